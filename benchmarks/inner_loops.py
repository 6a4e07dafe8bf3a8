"""llvm-mca's estimate of each matmul inner loop. It needs no such CPU, and it measures nothing.

    python benchmarks/inner_loops.py [llvm-mca]

"Of peak" compares the loop with its multiply instructions alone, issued as fast as the CPU model allows.
"""

import re
import shutil
import subprocess
import sys

from exact8 import jit
from exact8.isa import REGISTRY
from exact8.kernels.matmul.chains import MultiplyChains
from exact8.kernels.matmul.multipliers import integer_multipliers
from exact8.kernels.matmul.multipliers.long_chains import ChainMultiplier
from exact8.kernels.matmul.panel_product import PanelProduct

# For each back end: its multiply instruction, the products that it makes for one lane, and LLVM's CPU models.
BACK_ENDS = {
    "avx512-vnni": ("vpdpbusd", 4, ("icelake-server", "sapphirerapids")),
    "avx-vnni": ("vpdpbusd", 4, ("alderlake",)),
    "avx2": ("vpmaddubsw", 4, ("znver3", "skylake")),
    "neon-i8mm": ("usmmla", 8, ("neoverse-n2", "neoverse-v2")),
    "neon-dot": ("sdot", 4, ("neoverse-n1", "cortex-a55")),
    "neon": ("smull", 2, ("cortex-a72", "cortex-a53")),
}
# The chains' two loops, by their multiplies. The tile of 4 x 8 has 16 too, in a loop that also widens.
CHAIN_TILES = {16: ("int16 chains of 32 or more", "4 x 16"), 32: ("int16 chains of 16", "8 x 8")}
ITERATIONS = 200
_BLOCK_THAT_REPEATS = re.compile(r"^(\.?LBB\w+):.*\n((?:(?!\.?LBB\w+:).*\n)*?.*\s\1\n)", re.MULTILINE)


def inner_loop(assembly, instruction, count=None):
    """The lines of the loop that has the most of this instruction, or of the shortest that has `count` of them."""
    loops = [match[2] for match in _BLOCK_THAT_REPEATS.finditer(assembly)]
    if count:
        return min((loop.splitlines() for loop in loops if loop.count(instruction) == count), key=len)
    return max(loops, key=lambda loop: loop.count(instruction)).splitlines()


def simulate(program, architecture, cpu, lines, figure):
    command = [program, f"-mtriple={architecture}", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join([*lines, ""]), capture_output=True, text=True, check=True).stdout
    return float(re.search(rf"{figure}:\s+([\d.]+)", report)[1])


def main():
    names = sys.argv[1:] or ["llvm-mca-19", "llvm-mca"]
    program = next(filter(shutil.which, names), None) or sys.exit(f"cannot find {' or '.join(names)}")
    print("| Back end | Strategy | Rows x channels | CPU model | Cycles | Of peak |\n|---|---|---|---|--:|--:|")
    for name, (instruction, _, cpus) in BACK_ENDS.items():
        isa = REGISTRY[name]
        multipliers = integer_multipliers(isa)
        kernels = [
            (dot, f"{dot.rows} x {dot.channels}", PanelProduct(isa, dot, dot.channels), None) for dot in isa.dots
        ]
        if any(isinstance(each, ChainMultiplier) for each in multipliers):
            kernels[:0] = [(*names, MultiplyChains(isa), count) for count, names in CHAIN_TILES.items()]
        for strategy, tile, kernel, count in kernels:
            loop = inner_loop(jit.assembly(kernel), instruction, count)
            multiplies = [line for line in loop if instruction in line]
            for cpu in cpus:
                cycles = simulate(program, isa.target.architecture, cpu, loop, "Total Cycles") / ITERATIONS
                least = simulate(program, isa.target.architecture, cpu, multiplies, "Block RThroughput")
                print(f"| `{name}` | {strategy} | {tile} | {cpu} | {cycles:.1f} | {least / cycles:.0%} |")


if __name__ == "__main__":
    main()
