package blocks

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// shell runs a script in a directory that has each block as DUMP.RANK. The mounts are $A and $B.
func (j job) shell(script string) {
	j.t.Helper()
	dir := j.t.TempDir()
	for dump := range 4 {
		for rank := range 4 {
			must(j.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%d.%d", dump, rank)), j.block(dump, rank), 0o644))
		}
	}
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, append(jobtest.Env(), "A="+j.Mounts[0], "B="+j.Mounts[1], "BACKING="+j.Backing)
	if r := jobtest.Spawn(j.t, cmd).Wait(); r.Code != 0 {
		j.t.Fatalf("the script ended with status %d: %s", r.Code, r.Stderr)
	}
}

func TestOnlyTheWritersLastCloseCompletesABlock(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	for dump, between := range map[int]func(*os.File) error{
		2: func(*os.File) error { return exec.Command("true").Run() },
		3: func(f *os.File) error {
			copied, err := syscall.Dup(int(f.Fd()))
			must(t, err)
			return syscall.Close(copied)
		},
	} {
		j.write("x", 1, 0, 1, 2, 3)
		j.write("x", dump, 1, 2, 3)
		f := j.open(j.path("x", 0), replace)
		j.writeAt(f, make([]byte, len(j.block(dump, 0))), 0)
		must(t, between(f))
		j.wantPublished("x", 1)
		j.writeAt(f, j.block(dump, 0), 0)
		must(t, f.Close())
		j.wantPublished("x", dump)
	}
}

func TestShellsWriteBlocks(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.shell(`
		for dump in 1 2; do
			cat $dump.0 > $A/b.x.0
			dd if=$dump.1 of=$B/b.x.1 status=none
			sh -c "cp $dump.2 $A/b.x.2; true"
			{ head -c 100 $dump.3; tail -c +101 $dump.3; } > $B/b.x.3
			cp $BACKING/x.lat $BACKING/$dump.lat
		done
		# The opener is the shell, and its block is not finished while it holds it.
		for rank in 0 1 2; do cat 3.$rank > $A/b.held.$rank; done
		exec 3> $B/b.held.3
		cat 3.3 >&3
		test ! -e $BACKING/held.lat
		exec 3>&-
		test -e $BACKING/held.lat
		# One rank after another, each with all of its dumps.
		for rank in 0 1 2 3; do for dump in 1 2 3; do cp $dump.$rank $A/b.turns.$rank; done; done`)
	wantBytes(t, j.final("1"), j.rule.Payload(1))
	j.wantPublished("x", 2)
	j.wantPublished("held", 3)
	j.wantPublished("turns", 3)
}

func TestPythonWorkersWriteBlocks(t *testing.T) {
	jobtest.Need(t, "python3")
	j := start(t, small(), jobtest.Options{})
	j.shell(`python3 - <<'END'
import multiprocessing, os, shutil

def write(step: str, dump: int, rank: int) -> None:
    shutil.copyfile(f"{dump}.{rank}", f"{os.environ['AB'[rank % 2]]}/b.{step}.{rank}")

fork = multiprocessing.get_context("fork")
with fork.Pool(6) as pool:
    for dump in range(4):
        pool.starmap(write, [("pool", dump, rank) for rank in range(4)], chunksize=1)
for dump in range(4):
    children = [fork.Process(target=write, args=("children", dump, rank)) for rank in (1, 2, 3)]
    for child in children:
        child.start()
    write("children", dump, 0)
    for child in children:
        child.join()
END`)
	j.wantPublished("pool", 3)
	j.wantPublished("children", 3)
}

func TestALaunchNeverCompletesTheDumpOfAnother(t *testing.T) {
	t.Parallel()
	j := start(t, small(), jobtest.Options{})
	w := j.processes()
	// The new launch comes first to the ranks that the old one had finished, or to those that it had not.
	orders := map[string][]int{"ahead": {0, 1, 2, 3}, "behind": {3, 2, 1, 0}}
	for _, c := range []struct {
		name            string
		named, launcher bool
	}{{"named", true, false}, {"launcher", false, true}, {"loop", false, false}} {
		for key, order := range orders {
			step, names := c.name+key, []string{"", ""}
			if c.named {
				names = []string{"1" + key, "2" + key}
			}
			old := w.launch(names[0], c.launcher)
			if !c.named { // only a name can tell that a launch died in its first dump
				w.dump(old, step, 1, 0, 1, 2, 3)
			}
			w.dump(old, step, 2, 0, 1)
			w.killAll(old)
			again := w.launch(names[1], c.launcher)
			for dump := 3; dump <= 4; dump++ {
				w.dump(again, step, dump, order...)
				j.wantPublished(step, dump)
			}
			w.killAll(again)
		}
	}
	j.wantFailure("loopbehind.lat", "missing: ranks 2, 3")
}

func TestClearingUpDoesNotHideALostLaunch(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.shell(`
		export SLURM_JOB_ID=7 SLURM_NTASKS=4
		for rank in 0 1; do SLURM_STEP_ID=0 cp 1.$rank $A/b.x.$rank; done
		for dump in 2 3; do for rank in 3 2 1 0; do SLURM_STEP_ID=1 cp $dump.$rank $A/b.x.$rank; done; done
		mv $B/x.lat $B/result.lat
		rm -f $B/b.x.*`)
	j.wantPublished("result", 3)
	j.wantFailure("missing: ranks 2, 3")
}

func TestSmallLaunchesMakeOneCheckpoint(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.shell(`for dump in 1 2; do for rank in 0 1 2 3; do
		SLURM_JOB_ID=7 SLURM_STEP_ID=$dump$rank SLURM_NTASKS=1 cp $dump.$rank $A/b.x.$rank
	done; done`)
	j.wantPublished("x", 2)
}

func TestRealLaunchersNameTheirLaunches(t *testing.T) {
	t.Parallel()
	for name, mpiexec := range map[string]string{
		"hydra":   "mpiexec.mpich -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1",
		"openmpi": "mpiexec.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
	} {
		t.Run(name, func(t *testing.T) {
			jobtest.Need(t, strings.Fields(mpiexec)[0])
			j := start(t, small(), jobtest.Options{})
			j.shell(`
				launch() { ` + mpiexec + ` -n 4 sh -c "rank=\$PMI_RANK\$OMPI_COMM_WORLD_RANK; case \$rank in $2) cp $1.\$rank $A/b.x.\$rank;; esac"; }
				launch 1 '[01]'
				launch 2 '[23]'
				test ! -e $BACKING/x.lat
				launch 3 '*'`)
			j.wantPublished("x", 3)
			j.wantFailure("missing: ranks 2, 3", "missing: ranks 0, 1")
		})
	}
}

func TestANewLaunchRestartsFromTheLastWholeDump(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.shell(`
		export SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_STEP_ID=0
		for rank in 0 1 2 3; do cp 1.$rank $A/b.x.$rank; done
		cp 2.0 $A/b.x.0
		cmp 2.0 $B/b.x.0
		SLURM_STEP_ID=1 SLURM_NTASKS=6 cmp 1.0 $B/b.x.0`)
	j.wantFailure("a launch of 6 ranks is reading x.lat")
}

func TestANewLaunchNeverReadsWhatTheLastLeftUnfinished(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.shell(`
		for rank in 0 1 2 3; do cp 1.$rank $BACKING/b.old.$rank; cp 1.$rank $A/b.short.$rank; done
		export SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_STEP_ID=0
		cp 2.0 $A/b.old.0
		cp 2.0 $A/b.first.0
		head -c 10 2.0 > part
		cp part $A/b.short.0
		export SLURM_STEP_ID=1
		for rank in 0 1 2 3; do cmp 1.$rank $B/b.old.$rank >&2; done
		if cat $B/b.first.0 > copy; then exit 9; fi
		cp $B/b.short.0 copy
		cmp 1.0 copy >&2`)
	j.wantFailure("another launch left first.lat unfinished")
}
