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

// --consistency session is still accepted, and changes nothing.
func TestSteadyWritesAreCoherent(t *testing.T) {
	job := start(t, 3, "--consistency", "session")
	t.Run("disjoint writes", func(t *testing.T) {
		want := noise(1, 10*extent+1)
		writeStrided(t, job, "lattice", want)
		fileHolds(t, filepath.Join(job.Backing, "lattice"), want)
	})
	t.Run("another node breaks in", func(t *testing.T) {
		steady, other := create(t, job.Path(0, "steady")), create(t, job.Path(1, "steady"))
		var want []byte
		next := 7
		write := func(runs int) {
			for range runs {
				p := noise(byte(next/400), 100)
				want = append(append(want, make([]byte, next-len(want))...), p...)
				put(t, steady, int64(next), p)
				next += 400
			}
		}
		for way := range 6 {
			before := job.Total().WritesClaimed
			jobtest.Eventually(t, "a steady writer to use a claim", func() bool {
				write(40)
				return job.Total().WritesClaimed > before
			})
			write(3) // starting a process closed a copy of the descriptor, which delivered its batch
			switch last := len(want) - 50; way {
			case 0:
				holds(t, other, want)
			case 1:
				put(t, other, int64(last), []byte("later"))
				copy(want[last:], "later")
			case 2:
				must(t, other.Truncate(int64(last)))
				want = want[:last]
			case 3:
				appender := open(t, job.Path(2, "steady"), os.O_WRONLY|os.O_APPEND)
				_, err := appender.WriteString("end")
				must(t, err, appender.Close())
				want = append(want, "end"...)
			case 4:
				if size := stat(t, other).Size; size != int64(len(want)) {
					t.Errorf("the size is %d, want %d", size, len(want))
				}
			case 5:
				must(t, try(steady, unix.F_WRLCK, 0, 0))
				write(3)
				must(t, try(steady, unix.F_UNLCK, 0, 0), try(other, unix.F_WRLCK, 0, 0))
				holds(t, other, want)
			}
		}
		must(t, steady.Close(), other.Close())
		fileHolds(t, filepath.Join(job.Backing, "steady"), want)
	})
	t.Run("locks carry data", func(t *testing.T) { countUnderLock(t, job, "counter") })
	t.Run("appends", func(t *testing.T) { appendRecords(t, job, "log") })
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
