#!/usr/bin/env bash
# Measures the interposer and block files against their rivals, with lattice.sh, and prints the ratios of medians.
#
#   ratios.sh OLD_LEXFS [PART...]    all three parts unless some are named; OLD_LEXFS is used only by tmpfs
#
#   gluster  durable write and cold read, against raw and against the best of ROMIO, OMPIO and two-phase
#   held     time held up under --drain background on GlusterFS, against the best of those three
#   tmpfs    write and warm read, against the older binary
#
#   LIMIT    seconds for the whole run, which the parts share (default: 450). Each makes at least one round
#   ROUNDS   the most rounds in each part (default: 9)
#   WAYS     the ways through lexfs (default: "interposer blocks")
#   BED      a test bed that is up already, with 4 clients (default: one is made, on port $PORT or 24787)
#
# GLOBAL, LEXFS and FLAGS go to lattice.sh. The peers keep their shared memory. GlusterFS needs root.
#
#   make && test/testbed/ratios.sh /path/to/old/lexfs
#   LIMIT=60 WAYS=blocks test/testbed/ratios.sh /path/to/old/lexfs tmpfs
set -euo pipefail
here=$(dirname "$0")
export OLD=${1:?usage: ratios.sh OLD_LEXFS [gluster] [held] [tmpfs]}
shift
(($#)) || set -- gluster held tmpfs
read -ra ours <<<"${WAYS:-interposer blocks}"
peers=(romio ompio two-phase)
limit=${LIMIT:-450}

declare -A weight=([gluster]=5 [held]=2 [tmpfs]=3) # in proportion to the length of a round
weights=0
for part; do
  [[ ${weight[$part]:-} ]] || { echo "unknown part: $part" >&2; exit 2; }
  weights=$((weights + weight[$part]))
  [[ $part != tmpfs ]] || command -v "$OLD" >/dev/null || { echo "$OLD is not a program" >&2; exit 2; }
done

work=$(mktemp -d) memory=$(mktemp -d -p /dev/shm)
trap '[[ ! -d $work/bed ]] || "$here/gluster.sh" down "$work/bed"; rm -rf --one-file-system "$work" "$memory"' EXIT
bed=${BED:-$work/bed}
[[ ${BED:-} || $* == tmpfs ]] || "$here/gluster.sh" up "$bed" 4 "${PORT:-24787}"

# measure PART MEASURES DIR WAY... gives the part its share of the time that is left.
measure() {
  echo "$1:"
  LIMIT=$(((limit - SECONDS) * weight[$1] / weights)) MEASURE=$2 "$here/lattice.sh" "$3" "${ROUNDS:-9}" "${@:4}" |
    tee "$work/medians" | sed 's/^/  /'
  weights=$((weights - weight[$1]))
}

# ratio TITLE MEASURE RIVAL... divides each of our speeds by the best rival's, in which WAY stands for
# ours. For the time held up it divides the times.
ratio() {
  printf '%-44s' "$1"
  for way in "${ours[@]}"; do
    awk -v way="$way" -v measure="$2" -v rivals=" ${*:3} " '
      BEGIN { gsub("WAY", way, rivals) }
      $2 == measure && $1 == way { speed = $3 }
      $2 == measure && index(rivals, " " $1 " ") && $3 > best { best = $3 }
      END { printf "%12.2f", measure == "held" ? best / speed : speed / best }' "$work/medians"
  done
  echo
} >>"$work/ratios"

for part; do
  case $part in
    gluster)
      measure gluster "write cold" "$bed/{node}" raw "${peers[@]}" "${ours[@]}"
      ratio "GlusterFS, durable write, against raw" write raw
      ratio "GlusterFS, cold read, against raw" cold raw
      ratio "GlusterFS, durable write, against best peer" write "${peers[@]}"
      ratio "GlusterFS, cold read, against best peer" cold "${peers[@]}"
      ;;
    held)
      measure held held "$bed/{node}" "${peers[@]}" "${ours[@]}"
      ratio "Time held up, against best peer's" held "${peers[@]}"
      ;;
    tmpfs)
      measure tmpfs "write warm" "$memory" "${ours[@]}" "${ours[@]/#/old-}"
      ratio "tmpfs, write, against the older binary" write old-WAY
      ratio "tmpfs, warm read, against the older binary" warm old-WAY
      ;;
  esac
done
printf '\n%-44s' ""
printf '%12s' "${ours[@]}"
echo
cat "$work/ratios"
