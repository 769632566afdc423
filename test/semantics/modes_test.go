package semantics

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// writeStrided has each node write its share of want in the lattice pattern's small runs.
func writeStrided(t *testing.T, job *jobtest.Job, name string, want []byte) {
	const run = 4608
	together(t, len(job.Mounts), func(node int) error {
		f, err := os.OpenFile(job.Path(node, name), os.O_WRONLY|os.O_CREATE, 0o644)
		for off := node * run; off < len(want) && err == nil; off += len(job.Mounts) * run {
			_, err = f.WriteAt(want[off:min(off+run, len(want))], int64(off))
		}
		return errors.Join(err, f.Close())
	})
}

func TestSession(t *testing.T) {
	job := start(t, 3, "--consistency", "session")
	want := noise(1, 10*extent+1)
	t.Run("disjoint writes", func(t *testing.T) {
		writeStrided(t, job, "lattice", want)
		fileHolds(t, filepath.Join(job.Backing, "lattice"), want)
	})
	for name, publish := range map[string]func(*os.File) error{
		"close": (*os.File).Close,
		"fsync": (*os.File).Sync,
		"closing another descriptor of a locked file": func(f *os.File) error { return open(t, f.Name(), os.O_RDONLY).Close() },
		"unlock": func(f *os.File) error { return try(f, unix.F_UNLCK, 0, 0) },
	} {
		t.Run(name+" orders overlapping writes", func(t *testing.T) {
			first, second := create(t, job.Path(0, name)), create(t, job.Path(1, name))
			must(t, try(first, unix.F_WRLCK, 0, 0))
			put(t, first, 0, []byte("filled"))
			must(t, publish(first))
			holds(t, second, []byte("filled"))
			put(t, second, 0, []byte("data"))
			must(t, second.Close())
			fileHolds(t, job.Path(2, name), []byte("dataed"))
		})
	}
	t.Run("a node reads its own writes", func(t *testing.T) {
		put(t, create(t, job.Path(0, "own")), 0, []byte("batched"))
		fileHolds(t, job.Path(0, "own"), []byte("batched"))
	})
	t.Run("the interposer's writes need no close", func(t *testing.T) {
		first, second := create(t, job.Path(0, "viewed")), create(t, job.Path(1, "viewed"))
		must(t, setView(first, tagRun, 0, 100), setView(second))
		put(t, first, 0, []byte("filled"))
		put(t, second, 0, []byte("data"))
		holds(t, first, []byte("dataed"))
	})
	t.Run("a rename collects batches", func(t *testing.T) {
		put(t, create(t, job.Path(0, "draft")), 0, []byte("batched"))
		must(t, os.Rename(job.Path(1, "draft"), job.Path(1, "final")))
		fileHolds(t, filepath.Join(job.Backing, "final"), []byte("batched"))
	})
	t.Run("locks carry data", func(t *testing.T) { countUnderLock(t, job, "counter") })
	t.Run("appends", func(t *testing.T) { appendRecords(t, job, "log") })
}

func TestSessionRefusesUnorderedOverlap(t *testing.T) {
	job := start(t, 2, "--consistency", "session")
	first, second := create(t, job.Path(0, "clash")), create(t, job.Path(1, "clash"))
	put(t, first, 0, []byte("fill value"))
	_, err := second.WriteAt([]byte("data"), 3)
	if errors.Join(err, second.Close(), first.Close()) == nil {
		t.Error("no call failed")
	}
	failed := false
	for _, r := range job.End() {
		failed = failed || r.Code == 1 && strings.Contains(r.Stderr, "clash")
	}
	if !failed {
		t.Error("no daemon failed and named the file")
	}
}

func TestBackgroundDrain(t *testing.T) {
	job := start(t, 3, "--drain", "background")
	want := noise(1, 10*extent+1)
	writeStrided(t, job, "synced", want)
	fileHolds(t, job.Path(1, "synced"), want)
	if r := jobtest.Lexfs(t, "sync", job.Mounts[2]); r.Code != 0 {
		t.Fatal(r.Stderr)
	}
	fileHolds(t, filepath.Join(job.Backing, "synced"), want)
	writeStrided(t, job, "left", want)
	job.Stop()
	fileHolds(t, filepath.Join(job.Backing, "left"), want)
}

func TestKilledWriterLeavesItsFileInterrupted(t *testing.T) {
	job := start(t, 2)
	kill(child(t, "write", job.Path(0, "cut"), "ready"))
	must(t, os.WriteFile(job.Path(0, "emptied"), []byte("old"), 0o644))
	kill(child(t, "empty", job.Path(1, "emptied"), "ready"))

	f := create(t, job.Path(1, "whole"))
	put(t, f, 0, []byte("all"))
	bystander := exec.Command("sleep", "600")
	bystander.ExtraFiles = []*os.File{f}
	kill(jobtest.Spawn(t, bystander))
	must(t, f.Close())

	job.End()
	fileHolds(t, filepath.Join(job.Backing, "cut"), []byte("half"))
	for name, want := range map[string]string{"cut": "interrupted", "emptied": "interrupted", "whole": "unverified"} {
		if r := jobtest.Lexfs(t, "check", filepath.Join(job.Backing, name)); !strings.Contains(r.Stdout, want) {
			t.Errorf("%s should be %s: %s%s", name, want, r.Stdout, r.Stderr)
		}
	}
}

func TestFailedPassthroughWriteFailsTheJob(t *testing.T) {
	jobtest.NeedRoot(t)
	small := t.TempDir()
	must(t, unix.Mount("none", small, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { must(t, unix.Unmount(small, unix.MNT_DETACH)) })
	job := jobtest.Start(t, jobtest.Options{Backing: []string{small}, Flags: []string{"--rules", rulesFile(t, `passthrough = ["*.log"]`)}})
	f := create(t, job.Path(0, "full.log"))
	_, err := f.Write(make([]byte, 2<<20))
	refused(t, "too much", err, unix.ENOSPC)
	must(t, os.Truncate(f.Name(), 0))
	refused(t, "fsync, with room again", f.Sync(), unix.ENOSPC)
	refused(t, "close", f.Close(), unix.ENOSPC)
	if r := job.End()[0]; r.Code != 1 || !strings.Contains(r.Stderr, "full.log") {
		t.Errorf("the daemon exited with status %d", r.Code)
	}
}
