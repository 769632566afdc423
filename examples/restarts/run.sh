#!/bin/sh
# Usage: run.sh pencil|dales|heat DIR. Has lexfs infer the rule from a short run without lexfs. With that rule it
# runs 10 steps on 4 ranks, then restarts on 6 ranks and runs to step 20.
set -eu
here=$(dirname "$0")
code=${1:?give pencil, dales or heat}
dir=${2:?give a directory for the results}
mkdir -p "$dir/sample" "$dir/run"
dir=$(cd "$dir" && pwd)

if [ "$code" = heat ]; then
    set -- "${PYTHON:-python3}" "$here/heat.py"
else
    mpif90 -J "$dir" -o "$dir/$code" "$here/domain.f90" "$here/$code.f90"
    set -- "$dir/$code"
fi
case $code in
pencil) four=1x2x2 six=2x3x1 more=x1 ;; # the rule has a fourth dimension, for the fields
dales) four=2x2x1 six=3x2x1 more= ;;
heat) four=2x2 six=2x3 more= ;;
esac

if [ "$code" = pencil ]; then # as its start script would
    for rank in 0 1 2 3 4 5; do mkdir -p "$dir/sample/proc$rank" "$dir/run/proc$rank"; done
fi

mpirun -n 4 "$@" "$dir/sample" $four 0 2
lexfs infer "$dir/sample" >"$dir/inferred.toml"
# The only edit: the grid is to come from the environment.
sed 's/^grid = .*/grid = "${GRID}"/' "$dir/inferred.toml" >"$dir/rules.toml"

GRID=$four$more lexfs run "$dir/run" --rules "$dir/rules.toml" -- mpirun -n 4 "$@" "$dir/run" $four 0 10
GRID=$six$more lexfs run "$dir/run" --rules "$dir/rules.toml" -- mpirun -n 6 "$@" "$dir/run" $six 10 20

lexfs check "$dir/run"
