#!/bin/sh
# Usage: run.sh DIR. Runs 25 steps on 4 ranks, then restarts on 6 ranks and runs to step 50.
set -eu
here=$(dirname "$0")
dir=${1:?give a directory for the results}
mkdir -p "$dir"
dir=$(cd "$dir" && pwd)
mpif90 -O2 -o "$dir/stencil" "$here/stencil.f90"

GRID=2x2x1 lexfs run "$dir" --rules "$here/rules.toml" -- mpirun -n 4 "$dir/stencil" "$dir" 2x2x1 25
GRID=3x2x1 lexfs run "$dir" --rules "$here/rules.toml" -- mpirun -n 6 "$dir/stencil" "$dir" 3x2x1 50

lexfs check "$dir/restart.dat"
