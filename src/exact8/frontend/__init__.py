"""What every format's reader and session share: files, options, feeds and running."""
