"""From operations as plain data to native steps: the intermediate form, fusion, lowering and binding."""
