#!/bin/sh
# Usage: run.sh DIR. Runs 10 steps on 4 ranks, then 15 more on 3 ranks from the newest good checkpoint.
set -eu
here=$(dirname "$0")
dir=${1:?give a directory for the results}
mkdir -p "$dir"
dir=$(cd "$dir" && pwd)
mpicc -O2 -o "$dir/ramp" "$here/ramp.c"

GRID=2x2 lexfs run "$dir" --rules "$here/rules.toml" -- mpirun -n 4 "$dir/ramp" "$dir" 2x2 0 10

latest=$(lexfs check "$dir" --latest 'ramp.*.dat')
step=${latest%.dat}
step=${step##*.}
GRID=1x3 lexfs run "$dir" --rules "$here/rules.toml" -- mpirun -n 3 "$dir/ramp" "$dir" 1x3 "$step" $((step + 15))

lexfs check "$dir"/ramp.*.dat
