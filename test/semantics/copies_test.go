package semantics

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

// kernelCopies each copy some of a file at an offset to the end of another, as the kernel does it.
var kernelCopies = map[string]func(in, out int, at *int64) (int, error){
	"sendfile":        func(in, out int, at *int64) (int, error) { return unix.Sendfile(out, in, at, 1<<30) },
	"copy_file_range": func(in, out int, at *int64) (int, error) { return unix.CopyFileRange(in, at, out, nil, 1<<30, 0) },
	"splice": func(in, out int, at *int64) (int, error) {
		var pipe [2]int
		if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
			return 0, err
		}
		defer unix.Close(pipe[0])
		defer unix.Close(pipe[1])
		n, err := unix.Splice(in, at, pipe[1], nil, 32<<10, 0)
		if n > 0 {
			_, err = unix.Splice(pipe[0], nil, out, nil, int(n), 0)
		}
		return int(n), err
	},
}

// copyHolds checks what a copy within the kernel gives, without any call that would tell the kernel the size.
func copyHolds(t *testing.T, call string, f *os.File, want []byte) {
	t.Helper()
	out := open(t, f.Name()+".copy", os.O_RDWR|os.O_CREATE|os.O_TRUNC)
	defer out.Close()
	for at, n := int64(0), 1; n > 0; {
		var err error
		n, err = kernelCopies[call](fd(f), fd(out), &at)
		must(t, err)
	}
	holds(t, out, want)
}

func TestKernelCopiesSeeWhatWasClosedOrSynced(t *testing.T) {
	job := start(t, 2)
	rewrite := func(size int, publish func(*os.File) error) func(*os.File) ([]byte, error) {
		return func(f *os.File) ([]byte, error) {
			p := noise(byte(size), size)
			_, err := f.WriteAt(p, 0)
			return p, errors.Join(err, publish(f))
		}
	}
	changes := []func(*os.File) ([]byte, error){
		rewrite(10_000, (*os.File).Close), // from empty
		rewrite(10_001, (*os.File).Sync),  // within the last page
		rewrite(5*extent+2, (*os.File).Close),
		func(f *os.File) ([]byte, error) {
			p := noise(3, 5*extent+2)
			_, err := f.WriteAt(p, 0)
			return p, errors.Join(err, f.Sync())
		},
		func(f *os.File) ([]byte, error) { return noise(3, 5*extent+2)[:3*extent], f.Truncate(3 * extent) },
		func(f *os.File) ([]byte, error) { return noise(3, 100), f.Truncate(100) },
		func(f *os.File) ([]byte, error) {
			return append(noise(3, 100), make([]byte, 9000)...), f.Truncate(9100)
		},
	}
	for call := range kernelCopies {
		for writer, where := range []string{"this node", "another node"} {
			for kind, flags := range map[string]int{"read-only": os.O_RDONLY, "read-write": os.O_RDWR, "direct": unix.O_DIRECT} {
				name := fmt.Sprintf("%s, %s, changed by %s", call, kind, where)
				t.Run(name, func(t *testing.T) {
					must(t, os.WriteFile(job.Path(writer, name), nil, 0o644))
					old := open(t, job.Path(0, name), flags)
					for _, change := range changes {
						want, err := change(open(t, job.Path(writer, name), os.O_WRONLY))
						must(t, err)
						copyHolds(t, call, old, want)
					}
				})
			}
		}
	}
	t.Run("a file that fallocate has made longer", func(t *testing.T) {
		for node := range job.Mounts {
			name := fmt.Sprint("allocated", node)
			old := create(t, job.Path(0, name))
			must(t, os.Link(old.Name(), old.Name()+".link")) // the kernel has another inode for another name
			f := open(t, job.Path(node, name+".link"), os.O_WRONLY)
			must(t, unix.Fallocate(fd(f), 0, 0, extent), f.Close())
			copyHolds(t, "copy_file_range", old, make([]byte, extent))
		}
	})
	t.Run("a descriptor that has written too", func(t *testing.T) {
		old := create(t, job.Path(0, "both"))
		put(t, old, 0, []byte("mine"))
		for node, text := range []string{"this node's", "another node's bytes"} {
			f := create(t, job.Path(node, "both"))
			put(t, f, 0, []byte(text))
			must(t, f.Close())
			copyHolds(t, "copy_file_range", old, []byte(text))
		}
	})
}

// An open by way of /proc has no lookup of its own, so the test can act between the two.
func TestKernelCopiesSeeACloseBetweenLookupAndOpen(t *testing.T) {
	job, want := start(t, 2), noise(1, extent)
	for name, c := range map[string]struct {
		flags   int
		writing bool
	}{
		"read-only":                 {os.O_RDONLY, false},
		"read-only beside a writer": {os.O_RDONLY, true},
		"read-write":                {os.O_RDWR, false},
		"direct":                    {unix.O_DIRECT, false},
	} {
		t.Run(name, func(t *testing.T) {
			writer := create(t, job.Path(1, name))
			open(t, job.Path(0, name), os.O_WRONLY) // a second node's first open would pause the writer
			found := open(t, job.Path(0, name), unix.O_PATH)
			put(t, writer, 0, want)
			must(t, writer.Close())
			if c.writing {
				put(t, create(t, job.Path(1, name)), 0, want[:1])
			}
			copyHolds(t, "copy_file_range", reopen(t, found, c.flags), want)
		})
	}
}

// reopen opens the file that an O_PATH descriptor has found, with no new lookup.
func reopen(t *testing.T, found *os.File, flags int) *os.File {
	t.Helper()
	opened, err := unix.Open(fmt.Sprint("/proc/self/fd/", fd(found)), flags|unix.O_CLOEXEC, 0)
	must(t, err)
	f := os.NewFile(uintptr(opened), found.Name())
	t.Cleanup(func() { _ = f.Close() }) // it wrote nothing
	return f
}

func TestKernelCopiesOfAFileThatManyUpdate(t *testing.T) {
	job := start(t, 6)
	var files []*os.File
	for node := range job.Mounts {
		files = append(files, create(t, job.Path(node, "shared")))
	}
	for step := range byte(3) {
		want := noise(step, (int(step)+1)*extent)
		put(t, files[5], 0, want)
		must(t, files[5].Sync())
		if step == 0 {
			stat(t, files[0]) // until its first copy, such a descriptor has only the size that it last saw
		}
		copyHolds(t, "copy_file_range", files[0], want)
	}
}

func TestAKernelCopyOfAPassthroughFileEndsWhereATruncateCut(t *testing.T) {
	job := start(t, 2, "--rules", rulesFile(t, `passthrough = ["*.log"]`))
	old := create(t, job.Path(0, "a.log"))
	put(t, old, 0, noise(1, 100))
	must(t, os.Truncate(job.Path(1, "a.log"), 0))
	copyHolds(t, "sendfile", old, nil)
}

// The kernel reads ahead with several requests at once, and learns of a truncate from whichever is answered first.
func TestKernelCopiesEndWhereATruncateCut(t *testing.T) {
	job, long := start(t, 2), noise(1, 12*extent)
	for kind, flags := range map[string]int{"read-only": os.O_RDONLY, "read-write": os.O_RDWR, "direct": unix.O_DIRECT} {
		t.Run(kind, func(t *testing.T) {
			writer := create(t, job.Path(1, kind))
			old := open(t, job.Path(0, kind), flags)
			put(t, writer, 0, long[:100]) // telling the kernel of this size leaves a page that it must read by itself
			must(t, writer.Sync(), writer.Truncate(0))
			copyHolds(t, "sendfile", old, nil)
			for round := range 24 {
				put(t, writer, 0, long)
				must(t, writer.Sync())
				size := (1+round%8)*extent/2 + round/8*100
				must(t, writer.Truncate(int64(size)))
				copyHolds(t, "copy_file_range", old, long[:size])
			}
		})
	}
}

func TestKernelCopiesAgreeWithAByteArray(t *testing.T) {
	job, calls := start(t, 2), slices.Sorted(maps.Keys(kernelCopies))
	for seed := range uint64(*copySeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, name := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("file", seed)
			place := func() int { // often at a page's edge, or one byte to either side
				at := r.IntN([]int{1, 200, 3 * os.Getpagesize(), 6 * extent}[r.IntN(4)])
				if r.IntN(2) == 0 {
					at = max(at-at%os.Getpagesize()+r.IntN(3)-1, 0)
				}
				return at
			}
			writer := create(t, job.Path(r.IntN(2), name))
			old := open(t, job.Path(0, name), []int{os.O_RDONLY, os.O_RDWR, unix.O_DIRECT}[seed%3])
			var want []byte
			resize := func(n int) { want = append(want[:min(n, len(want))], make([]byte, max(n-len(want), 0))...) }
			for step := range 30 {
				switch at := place(); r.IntN(6) {
				case 0, 1:
					p := noise(byte(step), place()+1)
					put(t, writer, int64(at), p)
					must(t, writer.Sync())
					resize(max(len(want), at+len(p)))
					copy(want[at:], p)
					t.Logf("wrote %d bytes at %d", len(p), at)
				case 2, 3:
					must(t, writer.Truncate(int64(at)))
					resize(at)
					t.Logf("truncated to %d", at)
				case 4:
					holds(t, old, want)
					t.Log("read")
				}
				if r.IntN(2) == 0 {
					call := calls[r.IntN(len(calls))]
					t.Log(call)
					copyHolds(t, call, old, want)
				}
			}
		})
	}
}

var copySeeds = flag.Int("copy-seeds", 9, "how many histories of kernel copies to try")
