package blocks

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// In these tests 8 ranks take turns with a file of 8 MiB, and each has a part of every extent.
const turnRanks, turnBytes = 8, 8 << 20

func startTurns(t *testing.T, rule model.Rule, o jobtest.Options) job {
	o.Flags = append(o.Flags, "--extent=64K")
	return start(t, rule, o)
}

func columns() model.Rule {
	return model.Plain(256, []int{turnRanks, turnBytes / 256 / turnRanks}, turnRanks, 1)
}

// blocksOf returns every rank's block of the first dump.
func (j job) blocksOf() map[string][]byte {
	rule := j.rule
	rule.Naming = "{rank}"
	return rule.Blocks(rule.Payload(1), func(int) []byte { return nil }, false)
}

func (j job) dumpInTurn() {
	j.t.Helper()
	blocks := j.blocksOf()
	for rank := range turnRanks {
		must(j.t, os.WriteFile(j.path("1", rank), blocks[fmt.Sprint(rank)], 0o644))
	}
	if r := jobtest.Lexfs(j.t, "sync", j.Mounts[0]); r.Code != 0 {
		j.t.Fatalf("%+v", r)
	}
	j.wantPublished("1", 1)
}

// timesTheFile returns how often the job has written, spilled and loaded the file's bytes.
func (j job) timesTheFile() (written, spilled, loaded float64) {
	var status struct{ Total counters.Counters }
	must(j.t, json.Unmarshal([]byte(jobtest.Lexfs(j.t, "status", "--json", j.Mounts[0]).Stdout), &status))
	c := status.Total
	return float64(c.BytesOut) / turnBytes, float64(c.BytesSpilled) / turnBytes, float64(c.BytesLoaded) / turnBytes
}

func TestRanksThatTakeTurnsMoveEachByteOnce(t *testing.T) {
	t.Parallel()
	rule := columns()
	rule.Halo = []int{1, 0}
	j := startTurns(t, rule, jobtest.Options{})
	j.dumpInTurn()
	blocks := j.blocksOf()
	jobtest.Eventually(t, "a restart that loads nothing", func() bool { // a file is cached once it is older than a tick of the backing's clock
		_, _, before := j.timesTheFile()
		for rank := range turnRanks {
			wantBytes(t, j.path("1", rank), blocks[fmt.Sprint(rank)])
		}
		_, _, after := j.timesTheFile()
		return after == before
	})
	if written, _, loaded := j.timesTheFile(); written != 1 || loaded == 0 {
		t.Errorf("the file was written %.2f times and loaded %.2f times", written, loaded)
	}
}

func TestADumpLargerThanMemoryWaitsInTheSpillDirectory(t *testing.T) {
	t.Parallel()
	for _, drain := range []string{"close", "background"} {
		dir := t.TempDir()
		j := startTurns(t, columns(), jobtest.Options{Flags: []string{"--memory=512K", "--spill=${LOCAL}/n{node}", "--drain", drain}, Env: []string{"LOCAL=" + dir}})
		j.dumpInTurn()
		if written, spilled, loaded := j.timesTheFile(); written != 1 || loaded != 0 || spilled < 0.5 {
			t.Errorf("--drain %s: the file was written %.2f times, spilled %.2f times and loaded %.2f times", drain, written, spilled, loaded)
		}
		jobtest.WantNames(t, dir, "n0 n1")
		jobtest.WantNames(t, dir+"/n1", "")
	}
}

func TestASpillDirectoryThatIsFullOrAbsentLosesNothing(t *testing.T) {
	t.Parallel()
	jobtest.NeedRoot(t)
	small := t.TempDir()
	must(t, unix.Mount("tmpfs", small, "tmpfs", 0, "size=2m"))
	t.Cleanup(func() { _ = unix.Unmount(small, unix.MNT_DETACH) })
	for dir, cause := range map[string]syscall.Errno{small: unix.ENOSPC, filepath.Join(os.DevNull, "spill"): unix.ENOTDIR} {
		j := startTurns(t, columns(), jobtest.Options{Flags: []string{"--memory=512K", "--spill", dir}})
		j.dumpInTurn()
		j.wantLogged("--spill failed", cause.Error())
	}
}

func TestSpilledBytesGoWithAKilledDaemon(t *testing.T) {
	t.Parallel()
	jobtest.NeedRoot(t)
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	empty := func() bool {
		var st unix.Statfs_t
		must(t, unix.Statfs(dir, &st))
		return st.Bfree == st.Blocks
	}
	j := startTurns(t, columns(), jobtest.Options{Nodes: 1, Flags: []string{"--memory=512K", "--spill", dir}})
	if j.write("1", 1, 0); empty() {
		t.Fatal("nothing was spilled")
	}
	j.Daemons[0].Signal(syscall.SIGKILL)
	j.Wait()
	jobtest.Eventually(t, "the space is free", empty)
}

func TestASpillDirectoryNeedsItsVariables(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	r := jobtest.Lexfs(t, "run", t.TempDir(), "--local-nodes=2", "--spill=${NO_SUCH_DISK}/x", "--", "true")
	if r.Code == 0 || !strings.Contains(r.Stderr, "NO_SUCH_DISK\" is not set") {
		t.Errorf("%+v", r)
	}
}
