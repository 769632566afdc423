package semantics

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

const dumpSize = 4 * extent

func keeping(t *testing.T) []string {
	return []string{"--rules", rulesFile(t, `keep_previous = ["*.bin*"]`)}
}

func lstat(t *testing.T, path string) (st unix.Stat_t) {
	t.Helper()
	must(t, unix.Lstat(path, &st))
	return st
}

func latestIs(t *testing.T, dir, glob, want string) {
	t.Helper()
	if r := jobtest.Lexfs(t, "check", dir, "--latest", glob); r.Stdout != filepath.Join(dir, want)+"\n" {
		t.Errorf("the latest of %s is %q, want %s: %s", glob, r.Stdout, want, r.Stderr)
	}
}

func TestKeepPrevious(t *testing.T) {
	job := start(t, 3, keeping(t)...)
	for name, way := range map[string]struct {
		dump  func(path string, p []byte) error
		moves bool
	}{
		"O_TRUNC": {func(path string, p []byte) error { return os.WriteFile(path, p, 0o600) }, true},
		"truncate": {func(path string, p []byte) error {
			return errors.Join(os.Truncate(path, 0), os.WriteFile(path, p, 0o600))
		}, true},
		"unlink": {func(path string, p []byte) error { return errors.Join(os.Remove(path), os.WriteFile(path, p, 0o640)) }, true},
		"rename": {func(path string, p []byte) error {
			draft := filepath.Join(filepath.Dir(path), "draft")
			return errors.Join(os.WriteFile(draft, p, 0o640), os.Rename(draft, path))
		}, true},
		"ftruncate": {func(path string, p []byte) error {
			f := open(t, path, os.O_RDWR)
			err := f.Truncate(0)
			_, writeErr := f.Write(p)
			return errors.Join(err, writeErr, f.Close())
		}, false},
		"O_TRUNC beside a reader": {func(path string, p []byte) error {
			reader := open(t, path, os.O_RDONLY)
			err := os.WriteFile(path, p, 0o600)
			holds(t, reader, p)
			return errors.Join(err, reader.Close())
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			name += ".bin"
			stored, moved := filepath.Join(job.Backing, name), 0
			must(t, os.WriteFile(job.Path(0, name), noise(0, dumpSize), 0o640))
			for step := range byte(3) {
				before := lstat(t, stored)
				must(t, way.dump(job.Path(int(step), name), noise(step+1, dumpSize)))
				fileHolds(t, stored, noise(step+1, dumpSize))
				fileHolds(t, stored+".prev", noise(step, dumpSize))
				kept := lstat(t, stored+".prev")
				if kept.Mode != before.Mode || kept.Mtim != before.Mtim || kept.Nlink != 1 || lstat(t, stored).Mode != before.Mode {
					t.Errorf("the file was %+v, and its copy is %+v", before, kept)
				}
				if kept.Ino == before.Ino {
					moved++
				}
			}
			if way.moves != (moved > 0) { // a close that the kernel reports very late costs a copy
				t.Errorf("%d of 3 were kept without copying", moved)
			}
			must(t, open(t, job.Path(0, name), os.O_RDONLY).Sync())
			latestIs(t, job.Mounts[0], name, name)
		})
	}
	t.Run("a stage of under half the size replaces nothing", func(t *testing.T) {
		for step, size := range []int{dumpSize, dumpSize/2 - 1, dumpSize / 2} {
			must(t, os.WriteFile(job.Path(step, "staged.bin"), noise(byte(step), size), 0o644))
		}
		fileHolds(t, job.Path(0, "staged.bin.prev"), noise(0, dumpSize))
		must(t, os.Remove(job.Path(0, "staged.bin")))
		fileHolds(t, job.Path(0, "staged.bin.prev"), noise(2, dumpSize/2))
		latestIs(t, job.Backing, "staged.bin", "staged.bin.prev")
	})
	t.Run("dumps with the same size and time are told apart", func(t *testing.T) {
		second := time.Now().Truncate(time.Second)
		for name, dump := range map[string]func(file string, p []byte) error{
			"written.bin": func(file string, p []byte) error { return os.WriteFile(file, p, 0o644) },
			"appended.bin": func(file string, p []byte) error {
				f := open(t, file, os.O_WRONLY|os.O_CREATE|os.O_APPEND)
				err := f.Truncate(0)
				_, writeErr := f.Write(p)
				return errors.Join(err, writeErr, f.Close())
			},
			"renamed.bin": func(file string, p []byte) error {
				return errors.Join(os.WriteFile(job.Path(0, "draft"), p, 0o644), os.Rename(job.Path(0, "draft"), file))
			},
		} {
			t.Run(name, func(t *testing.T) {
				file := job.Path(0, name)
				for step := range byte(3) {
					must(t, dump(file, noise(step, dumpSize)), os.Chtimes(file, second, second))
				}
				fileHolds(t, file+".prev", noise(1, dumpSize))
			})
		}
	})
	t.Run("a crash left the file with both names", func(t *testing.T) {
		stored := filepath.Join(job.Backing, "both.bin")
		must(t, os.WriteFile(stored, noise(0, dumpSize), 0o644), os.Link(stored, stored+".prev"))
		f := create(t, job.Path(0, "both.bin"))
		put(t, f, 0, []byte("header"))
		must(t, f.Truncate(0))
		put(t, f, 0, noise(1, dumpSize))
		must(t, f.Close())
		fileHolds(t, stored, noise(1, dumpSize))
		fileHolds(t, stored+".prev", noise(0, dumpSize))
	})
	t.Run("a file that is being written is not whole", func(t *testing.T) {
		must(t, os.WriteFile(job.Path(0, "open.bin"), noise(0, dumpSize), 0o644))
		f := open(t, job.Path(1, "open.bin"), os.O_WRONLY|os.O_TRUNC)
		put(t, f, 0, noise(1, dumpSize))
		must(t, f.Sync(), os.Truncate(job.Path(2, "open.bin"), 0))
		fileHolds(t, job.Path(0, "open.bin.prev"), noise(0, dumpSize))
	})
	t.Run("a file that stays open is whole when it is synced", func(t *testing.T) {
		f, second := create(t, job.Path(0, "held.bin")), time.Now().Truncate(time.Second)
		for step := range byte(3) {
			must(t, f.Truncate(0))
			put(t, f, 0, noise(step, dumpSize))
			must(t, f.Sync(), os.Chtimes(f.Name(), second, second))
		}
		fileHolds(t, job.Path(1, "held.bin.prev"), noise(1, dumpSize))
		put(t, f, 0, []byte("not synced"))
		must(t, f.Truncate(0), f.Close())
		fileHolds(t, job.Path(1, "held.bin.prev"), noise(1, dumpSize))
	})
	t.Run("another name sees the file emptied", func(t *testing.T) {
		must(t, os.WriteFile(job.Path(0, "linked.bin"), noise(0, dumpSize), 0o644), os.Link(job.Path(0, "linked.bin"), job.Path(0, "twin")),
			os.WriteFile(job.Path(1, "linked.bin"), noise(1, dumpSize), 0o644))
		fileHolds(t, job.Path(2, "twin"), noise(1, dumpSize))
		fileHolds(t, job.Path(2, "linked.bin.prev"), noise(0, dumpSize))
	})
	t.Run("the kept copy can be put back, or removed", func(t *testing.T) {
		file := job.Path(0, "back.bin")
		must(t, os.WriteFile(file, noise(0, dumpSize), 0o644), os.WriteFile(file, noise(1, dumpSize), 0o644), os.Rename(file+".prev", file))
		fileHolds(t, file, noise(0, dumpSize))
		must(t, os.Remove(file), os.Remove(file+".prev"))
		if left := slices.DeleteFunc(listing(t, job.Backing), func(name string) bool { return !strings.Contains(name, "back.bin") }); len(left) > 0 {
			t.Errorf("left %q", left)
		}
	})
	for node, r := range job.End() {
		if r.Code != 0 || strings.Contains(r.Stderr, "in place") {
			t.Errorf("node %d exited with status %d: %s", node, r.Code, r.Stderr)
		}
	}
}

func TestKeepPreviousWithManyRanks(t *testing.T) {
	const ranks, share = 16, dumpSize / 16
	job := start(t, 4, keeping(t)...)
	for step := range byte(9) {
		files, want := make([]*os.File, ranks), noise(step, dumpSize)
		together(t, ranks, func(rank int) (err error) {
			flags := os.O_WRONLY | os.O_CREATE
			if step%3 == 0 || step%3 == 1 && rank == ranks/2 {
				flags |= os.O_TRUNC
			}
			if files[rank], err = os.OpenFile(job.Path(rank%4, "fld.bin"), flags, 0o644); err == nil && step%3 == 2 {
				err = files[rank].Truncate(0)
			}
			return err
		})
		together(t, ranks, func(rank int) error {
			_, err := files[rank].WriteAt(want[rank*share:][:share], int64(rank*share))
			return errors.Join(err, files[rank].Close())
		})
		if fileHolds(t, job.Path(1, "fld.bin"), want); step > 0 {
			fileHolds(t, job.Path(2, "fld.bin.prev"), noise(step-1, dumpSize))
		}
	}
	for node, r := range job.End() {
		if r.Code != 0 || strings.Contains(r.Stderr, "in place") {
			t.Errorf("node %d exited with status %d: %s", node, r.Code, r.Stderr)
		}
	}
}

func TestKeepPreviousOutlivesDeaths(t *testing.T) {
	flags := keeping(t)
	job := start(t, 2, flags...)
	whole := []byte("whole")
	for _, name := range []string{"killed.bin", "crashed.bin"} {
		must(t, os.WriteFile(job.Path(0, name), whole, 0o644), os.Truncate(job.Path(0, name), 0))
	}
	kill(child(t, "write", job.Path(1, "killed.bin"), "ready"))
	must(t, os.Truncate(job.Path(0, "killed.bin"), 0))
	fileHolds(t, job.Path(0, "killed.bin.prev"), whole)
	kill(child(t, "write", job.Path(1, "killed.bin"), "ready"))

	f := create(t, job.Path(1, "crashed.bin"))
	put(t, f, 0, []byte("half"))
	must(t, f.Sync())
	for _, daemon := range job.Daemons {
		daemon.Signal(unix.SIGKILL)
	}
	job.Wait()
	_ = f.Close() // its mount is dead
	for _, glob := range []string{"killed.bin", "crashed.bin"} {
		latestIs(t, job.Backing, glob, glob+".prev")
		latestIs(t, job.Backing, glob+"*", glob+".prev")
	}

	next := jobtest.Start(t, jobtest.Options{Nodes: 2, Backing: []string{job.Backing}, Job: "next", Flags: flags})
	for _, name := range []string{"killed.bin", "crashed.bin"} {
		must(t, os.WriteFile(next.Path(0, name), []byte("again"), 0o644))
		fileHolds(t, next.Path(1, name+".prev"), whole)
		must(t, os.WriteFile(next.Path(0, name), []byte("later"), 0o644))
		fileHolds(t, next.Path(1, name+".prev"), []byte("again"))
	}
}

func TestKeepPreviousTellsANewFileFromADamagedOneWithItsInodeNumber(t *testing.T) {
	job := start(t, 1, keeping(t)...)
	kill(child(t, "write", job.Path(0, "killed.bin"), "ready"))
	damaged := lstat(t, job.Path(0, "killed.bin")).Ino
	must(t, os.Remove(job.Path(0, "killed.bin")))
	for try := range 100 {
		f := create(t, job.Path(0, fmt.Sprint(try, ".bin")))
		if stat(t, f).Ino == damaged {
			put(t, f, 0, []byte("whole"))
			must(t, f.Close(), os.Remove(f.Name()))
			fileHolds(t, f.Name()+".prev", []byte("whole"))
			return
		}
	}
	t.Skip("the filesystem did not use the inode number again")
}

func TestKeepPreviousWarnsOnceOfWritingInPlace(t *testing.T) {
	job := start(t, 4, keeping(t)...)
	quarters := func(name string) {
		for node := range 4 {
			f := create(t, job.Path(node, name))
			put(t, f, int64(node)*dumpSize/4, noise(1, dumpSize/4))
			must(t, f.Close())
		}
	}
	for range 3 {
		quarters("rewritten.bin")
		f := open(t, job.Path(0, "sized.bin"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
		must(t, f.Truncate(dumpSize), f.Close())
		quarters("sized.bin")
		f = create(t, job.Path(0, "sized.bin"))
		put(t, f, 0, []byte("header"))
		must(t, f.Close())
	}
	_, err := os.Stat(job.Path(0, "rewritten.bin.prev"))
	refused(t, "a kept copy", err, unix.ENOENT)
	var warnings []string
	for _, r := range job.End() {
		for line := range strings.Lines(r.Stderr) {
			if strings.Contains(line, `"level":"warn"`) && strings.Contains(line, "in place") {
				warnings = append(warnings, line)
			}
		}
	}
	if len(warnings) != 1 || !strings.Contains(fmt.Sprint(warnings), "rewritten.bin") {
		t.Errorf("the warnings are %q", warnings)
	}
}
