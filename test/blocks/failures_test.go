package blocks

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestAnIncompleteCheckpointFailsTheJobAndKeepsTheLast(t *testing.T) {
	j := start(t, model.Plain(8, []int{12, 5}, 6, 1), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3, 4, 5)
	j.write("x", 2, 0, 4, 5)
	must(t, os.WriteFile(j.path("x", 2), j.block(2, 2)[:33], 0o644))
	j.wantFailure("missing: ranks 1, 3", "short: rank 2", "33 of its 80 bytes")
	j.wantPublished("x", 1)
	kept, _ := filepath.Glob(filepath.Join(j.Backing, ".lexfs-part.*"))
	if len(kept) != 1 {
		t.Fatalf("the bytes are kept in %q", kept)
	}
	j.wantLogged(kept[0])
	if got, _ := os.ReadFile(kept[0]); !bytes.HasPrefix(got, j.rule.Payload(2)[:16]) {
		t.Error("the hidden file lacks rank 0's bytes")
	}
	if r := jobtest.Lexfs(t, "check", j.final("x")); r.Code != 0 {
		t.Errorf("the older checkpoint is no longer good: %s", r.Stdout)
	}
}

func TestBlocksThatCanNeverBeComplete(t *testing.T) {
	rule := small()
	rule.Records, rule.Subrecord = 1, 1<<30
	j := start(t, rule, jobtest.Options{})

	j.write("long", 1, 0, 1, 2)
	f := j.open(j.path("long", 3), os.O_CREATE|os.O_WRONLY)
	j.writeAt(f, j.block(1, 3), 0)
	_, err := f.WriteAt([]byte{1}, int64(len(j.block(1, 3))))
	wantErrno(t, err, syscall.EFBIG)
	wantErrno(t, f.Close(), syscall.EFBIG)

	j.write("marker", 1, 0, 1, 2)
	data := j.block(1, 3)
	data[len(data)-4]++
	wantErrno(t, os.WriteFile(j.path("marker", 3), data, 0o644), syscall.EINVAL)

	// Cutting a block takes back what was written.
	j.write("hole", 1, 0, 1, 2)
	f = j.open(j.path("hole", 3), os.O_CREATE|os.O_WRONLY)
	j.writeAt(f, j.block(1, 3)[:200], 0)
	must(t, f.Truncate(0))
	j.writeAt(f, j.block(1, 3)[100:], 100)
	must(t, f.Close())

	j.write("deleted", 1, 0, 1, 2)
	j.remove("deleted", 1)
	j.write("deleted", 1, 3)

	for _, step := range []string{"long", "marker", "hole", "deleted"} {
		wantAbsent(t, j.final(step))
	}
	j.write("long", 2, 0, 1, 2, 3)
	j.wantPublished("long", 2)
	j.wantFailure("b.long.3 is too long", "wrong record markers: rank 3", "short: rank 3", "deleted: rank 1")
}

func TestARankOutsideTheGridFailsTheJob(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	wantAbsent(t, j.path("x", 4))
	wantErrno(t, os.WriteFile(j.path("x", 4), j.block(1, 0), 0o644), syscall.EINVAL)
	j.wantFailure("rank 4 is outside the grid 2.2.1")
	wantAbsent(t, filepath.Join(j.Backing, "b.x.4"))
}

func TestAShortBlockIsNotCompletedByTheNextDump(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	short := func(step string) {
		j.write(step, 1, 0, 1, 2)
		must(t, os.WriteFile(j.path(step, 3), j.block(1, 3)[:50], 0o644))
	}
	short("retry")
	j.write("retry", 1, 3)
	j.wantPublished("retry", 1)

	short("next")
	j.write("next", 2, 0, 3)
	wantAbsent(t, j.final("next"))
	j.write("next", 2, 1, 2)
	j.wantPublished("next", 2)

	// Rank 3 is first into the next dump, which looks like a retry until its bytes are seen.
	j.write("first", 0, 0, 1, 2, 3)
	short("first")
	j.write("first", 2, 3)
	j.wantPublished("first", 0)
	wantBytes(t, j.path("first", 3), j.block(2, 3))
	j.write("first", 2, 0, 1, 2)

	short("overtaken")
	f := j.open(j.path("overtaken", 3), os.O_WRONLY|os.O_TRUNC)
	j.write("overtaken", 2, 0)
	j.writeAt(f, j.block(2, 3), 0)
	must(t, f.Close())

	short("untruncated")
	f = j.open(j.path("untruncated", 3), os.O_WRONLY)
	j.writeAt(f, j.block(2, 3), 0)
	must(t, f.Close())

	// Rank 3 is so far ahead that deleting its short block leaves nothing of the dump.
	must(t, os.WriteFile(j.path("deleted", 3), j.block(1, 3)[:50], 0o644))
	j.remove("deleted", 3)
	j.write("deleted", 2, 3)
	j.write("deleted", 1, 0, 1)
	_ = os.WriteFile(j.path("deleted", 2), j.block(1, 2), 0o644) // it may be told of the loss
	wantAbsent(t, j.final("deleted"))

	j.wantFailure("next.lat", "no telling which dump")
	j.wantPublished("first", 2)
	wantAbsent(t, j.final("overtaken"))
	wantAbsent(t, j.final("untruncated"))
}

func TestAnEmptyBlockCountsAsADump(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	for _, step := range []string{"last", "first"} {
		j.write(step, 1, 0, 1, 2, 3)
		j.write(step, 2, 0, 1, 2)
		must(t, os.WriteFile(j.path(step, 3), nil, 0o644))
	}
	j.write("last", 3, 0, 1, 2, 3)
	j.wantPublished("last", 3)
	j.write("first", 3, 3, 0, 1, 2)
	j.wantPublished("first", 1)

	// Ranks that all try out their names first stay level.
	for dump := range 2 {
		for rank := range 4 {
			must(t, os.WriteFile(j.path("habit", rank), nil, 0o644))
			j.write("habit", dump, rank)
		}
		j.wantPublished("habit", dump)
	}
	j.wantFailure("last.lat", "first.lat")
	j.wantPublished("first", 1)
}

// A rank that forgets to close its block opens the next while the last is still open.
func TestABlockThatIsEmptiedWhileOpenIsNotCompletedByTheNextDump(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	j.write("x", 2, 1, 2, 3)
	forgotten := j.open(j.path("x", 0), replace)
	j.writeAt(forgotten, j.block(2, 0), 0)
	f := j.open(j.path("x", 0), replace)
	must(t, forgotten.Close())
	j.writeAt(f, j.block(3, 0), 0)
	must(t, f.Close())
	j.wantPublished("x", 1)
	j.write("x", 3, 1, 2, 3)
	j.wantFailure("no telling which dump")
	j.wantPublished("x", 3)
}

func TestSyncFailsWhileNobodyIsFinishingACheckpoint(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	wantSync := func(code int, text string) {
		t.Helper()
		if r := jobtest.Lexfs(t, "sync", j.Mounts[1]); r.Code != code || !strings.Contains(r.Stderr, text) {
			t.Fatalf("sync gave status %d and %q, want %d and %q", r.Code, r.Stderr, code, text)
		}
	}
	j.write("x", 1, 0, 1, 2)
	f := j.open(j.path("x", 3), os.O_CREATE|os.O_WRONLY)
	j.writeAt(f, j.block(1, 3)[:50], 0)
	wantSync(0, "")
	must(t, f.Close())
	wantSync(1, "short: rank 3")
	f = j.open(j.path("x", 3), os.O_WRONLY)
	j.writeAt(f, j.block(1, 3)[50:], 50)
	must(t, f.Close())
	wantSync(0, "")
	j.wantPublished("x", 1)
}

func TestARestartChecksTheSum(t *testing.T) {
	rule := small()
	rule.Halo, rule.Swap, rule.Records, rule.Subrecord = []int{1, 1, 0}, 8, 1, 1<<30
	j := start(t, rule, jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	for rank := range 4 {
		wantBytes(t, j.path("x", rank), j.block(1, rank))
	}
	j.writeAt(j.open(j.final("x"), os.O_WRONLY), []byte("12345678"), 1000)
	for rank := range 3 {
		f, got := j.open(j.path("x", rank), os.O_RDONLY), make([]byte, len(j.block(1, rank)))
		for _, p := range [][2]int{{701, len(got)}, {13, 900}, {0, 20}} {
			_, err := f.ReadAt(got[p[0]:p[1]], int64(p[0]))
			must(t, err)
		}
	}
	_, err := os.ReadFile(j.path("x", 3))
	wantErrno(t, err, syscall.EIO)
	j.wantFailure("x.lat is corrupt")
}

func TestAKilledRanksBlockIsNotPublished(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 0, 1, 2)
	j.writeAndBeKilled()
	j.wantFailure("rank 3")
	wantAbsent(t, j.final("x"))
}

func TestAnotherWritersCloseDoesNotStandInForAKilledOne(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 0, 1, 2)
	other := j.open(j.path("x", 3), replace)
	j.writeAndBeKilled()
	must(t, other.Close())
	j.wantFailure("killed before closing: rank 3")
	wantAbsent(t, j.final("x"))
}

// writeAndBeKilled has a process write all of rank 3's block and never close it.
func (j job) writeAndBeKilled() {
	t := j.t
	in, feed, err := os.Pipe()
	must(t, err)
	defer feed.Close()
	cmd := exec.Command("dd", "bs=64k", "of="+j.path("x", 3))
	cmd.Stdin = in
	rank := jobtest.Spawn(t, cmd)
	must(t, in.Close())
	_, err = feed.Write(j.block(1, 3))
	must(t, err)
	jobtest.Eventually(t, "the whole block", func() bool {
		st, err := os.Stat(j.path("x", 3))
		return err == nil && st.Size() == int64(len(j.block(1, 3)))
	})
	rank.Signal(syscall.SIGKILL)
	rank.Wait()
}

// Whenever the daemons are killed, the final name holds one whole dump, and any description is that dump's.
func TestKillingTheJobLeavesAWholeCheckpoint(t *testing.T) {
	dir := t.TempDir()
	for round := range 4 {
		j := start(t, small(), jobtest.Options{Backing: []string{dir}, Job: strings.Repeat("j", round+1), Flags: []string{"--drain", "background"}})
		j.write("x", 0, 0, 1, 2, 3)
		wantBytes(t, j.path("x", 0), j.block(0, 0))
		for dump := 1; dump <= round+1; dump++ {
			j.write("x", dump, 0, 1, 2, 3)
		}
		for _, d := range j.Daemons {
			d.Signal(syscall.SIGKILL)
		}
		j.Wait()
		got, err := os.ReadFile(j.final("x"))
		must(t, err)
		dump := slices.IndexFunc([]uint64{0, 1, 2, 3, 4}, func(dump uint64) bool { return bytes.Equal(got, j.rule.Payload(dump)) })
		if dump < 0 {
			t.Fatal("the file is of no one dump")
		}
		if _, err := os.Stat(j.final("x") + ".json"); err == nil {
			j.wantPublished("x", dump)
		}
	}
}

func TestADeadNodeFailsEveryCheckpointThatNeedsIt(t *testing.T) {
	t.Parallel()
	j := start(t, small(), jobtest.Options{Flags: []string{"--peer-timeout", "2s"}})
	steps := []string{"a", "b", "c", "d"} // with homes on both nodes
	var files []*os.File
	for _, step := range steps {
		j.write(step, 1, 0, 1, 2, 3)
		j.write(step, 2, 1, 2)
		for _, rank := range []int{0, 3} {
			f := j.open(j.path(step, rank), os.O_WRONLY|os.O_TRUNC)
			j.writeAt(f, j.block(2, rank), 0)
			files = append(files, f)
		}
	}
	j.Daemons[1].Signal(syscall.SIGKILL)
	j.Daemons[1].Wait()
	for _, f := range files {
		f.Close()
	}
	j.wantFailure("a.lat", "b.lat", "c.lat", "d.lat")
	for _, step := range steps {
		j.wantPublished(step, 1)
	}
}

func TestANodeThatHasLeftStillPublishes(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	if r := jobtest.Lexfs(t, "unmount", j.Mounts[1]); r.Code != 0 {
		t.Fatal(r.Stderr)
	}
	j.Mounts[1] = j.Mounts[0]
	for _, step := range []string{"a", "b", "c", "d"} {
		j.write(step, 1, 0, 1, 2, 3)
		j.wantPublished(step, 1)
		wantBytes(t, j.path(step, 0), j.block(1, 0))
	}
	j.Mounts = j.Mounts[:1]
}

func TestABackingErrorLeavesTheOlderCheckpoint(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("x", 1, 0, 1, 2, 3)
	for node := range j.Daemons {
		must(t, unix.Prlimit(j.Pid(node), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4096, Max: 4096}, nil))
	}
	j.write("x", 2, 0, 1, 2)
	wantErrno(t, os.WriteFile(j.path("x", 3), j.block(2, 3), 0o644), syscall.EFBIG)
	wantBytes(t, j.path("x", 3), j.block(1, 3))
	j.wantFailure("file too large", "Its bytes are kept in")
	j.wantPublished("x", 1)
}

func TestABlockOpenAtTerminationIsStoredButNotPublished(t *testing.T) {
	j := start(t, model.Plain(8, []int{100}, 2), jobtest.Options{})
	j.write("x", 1, 0)
	j.writeAt(j.open(j.path("x", 1), os.O_CREATE|os.O_WRONLY), j.block(1, 1), 0)
	j.terminate()
	j.wantFailure("still open: rank 1")
	wantAbsent(t, j.final("x"))
	kept, _ := filepath.Glob(filepath.Join(j.Backing, ".lexfs-part.*"))
	wantBytes(t, strings.Join(kept, " "), j.rule.Payload(1))
}

// Fortran opens without O_TRUNC, so the home has heard of no byte of this dump.
func TestADumpThatNoRankHasClosedAtTerminationFailsTheJob(t *testing.T) {
	j := start(t, model.Plain(8, []int{100}, 2), jobtest.Options{})
	for rank := range 2 {
		j.writeAt(j.open(j.path("x", rank), os.O_CREATE|os.O_WRONLY), j.block(1, rank), 0)
	}
	j.terminate()
	j.wantFailure("still open: ranks 0", "Its bytes are kept in")
}

func TestAnOlderCheckpointGoesOnlyAfterTheNewerIsPublished(t *testing.T) {
	for name, remove := range map[string]func(j job, step string){
		"blocks": func(j job, step string) { j.remove(step, 0, 1, 2, 3) },
		"file": func(j job, step string) {
			must(j.t, errors.Join(os.Remove(j.at(0, step+".lat")), ifPresent(os.Remove(j.at(0, step+".lat.json")))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			j := start(t, small(), jobtest.Options{Flags: []string{"--drain", "background"}})
			j.write("1", 1, 0, 1, 2, 3)
			j.write("2", 2, 0, 1, 2)
			remove(j, "1")
			j.wantPublished("1", 1)
			j.write("2", 2, 3)
			wantAbsent(t, j.at(0, "1.lat"))
			j.wantPublished("2", 2)

			for node := range j.Daemons {
				must(t, unix.Prlimit(j.Pid(node), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4096, Max: 4096}, nil))
			}
			j.write("3", 3, 0, 1, 2)
			_ = os.WriteFile(j.path("3", 3), j.block(3, 3), 0o644) // the error may come after it has returned
			remove(j, "2")
			j.wantFailure("file too large", "2.lat was kept although it was deleted")
			j.wantPublished("2", 2)
		})
	}
}

func TestADumpThatCannotBeginKeepsTheOlderCheckpoint(t *testing.T) {
	j := start(t, small(), jobtest.Options{})
	j.write("1", 1, 0, 1, 2, 3)
	must(t, os.Mkdir(j.final("2")+".json", 0o755)) // which is in the way of the description
	for rank := range 4 {
		if os.WriteFile(j.path("2", rank), j.block(2, rank), 0o644) == nil {
			t.Fatal("the dump began")
		}
	}
	j.remove("1", 0, 1, 2, 3)
	j.wantFailure("1.lat was kept although it was deleted")
	j.wantPublished("1", 1)
}

func TestACrashAfterADeleteLeavesACheckpoint(t *testing.T) {
	j := start(t, withHeader(small()), jobtest.Options{Flags: []string{"--drain", "background"}})
	j.write("1", 1, 0, 1, 2, 3)
	j.open(j.at(0, "2.lat"), os.O_CREATE|os.O_WRONLY) // which holds back publishing
	j.write("2", 2, 0, 1, 2, 3)
	j.remove("1", 0, 1, 2, 3)
	j.crash()
	j.wantPublished("1", 1)
}

// withOldFiles starts a job in a directory that has real per-rank files of step 1.
func withOldFiles(t *testing.T, drain string) job {
	j := start(t, withHeader(small()), jobtest.Options{Flags: []string{"--drain", drain}})
	for rank := range 4 {
		must(t, os.WriteFile(filepath.Join(j.Backing, fmt.Sprint("b.1.", rank)), j.block(1, rank), 0o644))
	}
	return j
}

func TestPerRankFilesGoOnceTheNextDumpIsDurable(t *testing.T) {
	j := withOldFiles(t, "background")
	j.write("2", 2, 0, 1, 2, 3)
	j.remove("1", 0, 1, 2, 3)
	j.crash()
	j.wantPublished("2", 2)
	if left, _ := filepath.Glob(j.Backing + "/b.1.*"); len(left) > 0 {
		t.Errorf("%q were deleted and are still there", left)
	}
}

func TestPerRankFilesStayIfTheNextDumpFails(t *testing.T) {
	shortBlock := func(j job) {
		j.write("2", 2, 0, 1, 2)
		must(j.t, os.WriteFile(j.path("2", 3), j.block(2, 3)[:8], 0o644))
	}
	for _, c := range []struct {
		name, drain string
		dump        func(job)
	}{
		{"a short block", "close", shortBlock},
		{"a short block in the background", "background", shortBlock},
		{"publishing", "background", func(j job) {
			j.write("2", 2, 0, 1, 2)
			f := j.open(j.path("2", 3), replace)
			j.writeAt(f, j.block(2, 3), 0)
			must(j.t, os.Mkdir(j.final("2"), 0o755), f.Close())
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			j := withOldFiles(t, c.drain)
			c.dump(j)
			wantErrno(t, os.Remove(j.path("1", 3)), syscall.EBUSY)
			wantBytes(t, j.path("1", 3), j.block(1, 3))
			j.wantFailure("may be part of the last good dump")
		})
	}
}

func TestARankMayDeleteItsOldFileBeforeTheDumpIsFinished(t *testing.T) {
	j := withOldFiles(t, "background")
	head := j.open(j.at(0, "2.lat"), os.O_CREATE|os.O_WRONLY)
	for rank := range 4 {
		must(t, os.WriteFile(j.path("2", rank), j.block(2, rank)[:8], 0o644))
	}
	for rank := range 4 {
		f := j.open(j.path("2", rank), os.O_WRONLY)
		j.writeAt(f, j.block(2, rank)[8:], 8)
		must(t, f.Close())
		j.remove("1", rank)
		_, err := os.Stat(j.path("1", rank))
		wantErrno(t, err, syscall.ENOENT)
	}
	must(t, head.Close())
	j.Stop()
	wantListing(t, j.Backing, "2.lat", "2.lat.json")
}

func TestAnOldStepThatIsJoinedLateIsNotTheLatest(t *testing.T) {
	j, old, then := start(t, small(), jobtest.Options{}), t.TempDir(), time.Now().Add(-time.Hour)
	j.write("2", 2, 0, 1, 2, 3)
	for rank := range 4 {
		path := filepath.Join(old, fmt.Sprint("b.1.", rank))
		must(t, os.WriteFile(path, j.block(1, rank), 0o644), os.Chtimes(path, then, then))
	}
	must(t, os.WriteFile(filepath.Join(old, "rules"), []byte(strings.Replace(j.rule.Text(), `"g/`, `"`, 1)), 0o644))
	j.Stop()
	joined := jobtest.Lexfs(t, "convert", "join", old, j.Backing, "--rules", filepath.Join(old, "rules"))
	if r := jobtest.Lexfs(t, "check", j.Backing, "--latest", "*.lat"); joined.Code != 0 || strings.TrimSpace(r.Stdout) != j.final("2") {
		t.Errorf("joining gave %+v, and then the latest is %+v", joined, r)
	}
	j.wantPublished("1", 1)
}

func ifPresent(err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
