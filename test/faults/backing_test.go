package faults

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// flaky is a real filesystem over a directory. Its fault runs before a file's calls, and may block.
type flaky struct {
	mount, under string
	fault        atomic.Pointer[func(op, name string) syscall.Errno]
	lookup       atomic.Pointer[func(name string) syscall.Errno]
}

// shortWrite as a fault makes a write take only half of its bytes.
const shortWrite = syscall.EAGAIN

func newFlaky(t *testing.T) *flaky {
	jobtest.NeedFUSE(t)
	f := &flaky{mount: t.TempDir(), under: t.TempDir()}
	root := &fs.LoopbackRoot{Path: f.under}
	server, err := fs.Mount(f.mount, &flakyNode{&fs.LoopbackNode{RootData: root}, f}, &fs.Options{
		MountOptions: fuse.MountOptions{DirectMount: os.Geteuid() == 0, DisableSplice: true},
	})
	must(t, err)
	t.Cleanup(func() {
		jobtest.ForceUnmount(f.mount)
		server.Wait()
	})
	return f
}

func (f *flaky) set(fault func(op, name string) syscall.Errno) { f.fault.Store(&fault) }
func (f *flaky) heal()                                         { f.fault.Store(nil) }

type flakyNode struct {
	*fs.LoopbackNode
	*flaky
}

func (n *flakyNode) at(op string) syscall.Errno {
	if fault := n.fault.Load(); fault != nil {
		return (*fault)(op, n.Path(nil))
	}
	return 0
}

func (n *flakyNode) WrapChild(_ context.Context, ops fs.InodeEmbedder) fs.InodeEmbedder {
	return &flakyNode{ops.(*fs.LoopbackNode), n.flaky}
}

func (n *flakyNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	if fault := n.lookup.Load(); fault != nil {
		if errno := (*fault)(name); errno != 0 {
			return nil, errno
		}
	}
	return n.LoopbackNode.Lookup(ctx, name, out)
}

// direct hides the descriptor from the kernel, which would otherwise go round the faults.
type direct struct{ *fs.LoopbackFile }

func (direct) PassthroughFd() (int, bool) { return 0, false }

func (n *flakyNode) Open(ctx context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	if errno := n.at("open"); errno != 0 {
		return nil, 0, errno
	}
	h, _, errno := n.LoopbackNode.Open(ctx, flags)
	if errno != 0 {
		return nil, 0, errno
	}
	return direct{h.(*fs.LoopbackFile)}, fuse.FOPEN_DIRECT_IO, 0
}

func (n *flakyNode) Create(ctx context.Context, name string, flags, mode uint32, out *fuse.EntryOut) (*fs.Inode, fs.FileHandle, uint32, syscall.Errno) {
	inode, h, _, errno := n.LoopbackNode.Create(ctx, name, flags, mode, out)
	if errno != 0 {
		return nil, nil, 0, errno
	}
	return inode, direct{h.(*fs.LoopbackFile)}, fuse.FOPEN_DIRECT_IO, 0
}

func (n *flakyNode) Write(ctx context.Context, h fs.FileHandle, p []byte, off int64) (uint32, syscall.Errno) {
	if errno := n.at("write"); errno == shortWrite {
		p = p[:(len(p)+1)/2]
	} else if errno != 0 {
		return 0, errno
	}
	return h.(direct).Write(ctx, p, off)
}

func (n *flakyNode) Read(ctx context.Context, h fs.FileHandle, p []byte, off int64) (fuse.ReadResult, syscall.Errno) {
	if errno := n.at("read"); errno != 0 {
		return nil, errno
	}
	return h.(direct).Read(ctx, p, off)
}

func (n *flakyNode) Fsync(context.Context, fs.FileHandle, uint32) syscall.Errno { return n.at("fsync") }
func (n *flakyNode) Flush(context.Context, fs.FileHandle) syscall.Errno         { return n.at("close") }

func TestBackingErrorSticksToItsFile(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		op    string
		errno syscall.Errno
	}{{"write", unix.ENOSPC}, {"write", unix.EDQUOT}, {"write", unix.EIO}, {"fsync", unix.EIO}, {"fsync", unix.ENOSPC}, {"close", unix.EDQUOT}} {
		t.Run(c.op+" "+unix.ErrnoName(c.errno), func(t *testing.T) {
			t.Parallel()
			backing := newFlaky(t)
			must(t, os.WriteFile(backing.under+"/bad", pattern(1, 0, span), 0o644))
			r, run := runRank(t, backing.mount, 3)
			bad, elsewhere, good := r.open("$LEXFS_DIR/0/bad"), r.open("$LEXFS_DIR/2/bad"), r.open("$LEXFS_DIR/1/good")
			must(t, good.write(1, 0, extent+1))
			backing.set(func(op, name string) syscall.Errno {
				if op == c.op && name == "bad" {
					return c.errno
				}
				return 0
			})
			_ = bad.write(2, 1000, span)
			wantErr(t, "fsync", bad.sync(), c.errno)

			backing.heal()
			for node, f := range map[int]file{0: bad, 2: elsewhere} {
				wantErr(t, fmt.Sprint("a later fsync on node ", node), f.sync(), c.errno)
				wantErr(t, fmt.Sprint("a later write on node ", node), f.write(2, 0, 1), c.errno)
				wantErr(t, fmt.Sprint("close on node ", node), f.close(), c.errno)
			}
			must(t, good.write(1, extent+1, span-extent-1), good.sync(), good.close())
			wantExit(t, jobtest.Lexfs(t, "sync", r.dir), 1, "bad: ", c.errno.Error())
			r.exit(0)
			wantExit(t, run.Wait(), 1, "\n  bad: ", c.errno.Error())
			wantBytes(t, backing.under+"/good", 1, span)
			wantSuspects(t, backing.under, map[string]string{"bad": "incomplete"})
		})
	}
}

func TestAnErrorThatNoCallReturnsFailsTheRun(t *testing.T) {
	t.Parallel()
	backing := newFlaky(t)
	r, run := runRank(t, backing.mount, 2)
	f := r.open("$LEXFS_DIR/0/late")
	must(t, f.write(1, 0, span), f.close())
	backing.set(func(op, name string) syscall.Errno {
		if op == "fsync" && name == "late" {
			return unix.EDQUOT
		}
		return 0
	})
	r.exit(0)
	wantExit(t, run.Wait(), 1, "\n  late: ", "quota")
}

func TestFailFastEndsTheCommandAtALostFile(t *testing.T) {
	t.Parallel()
	backing := newFlaky(t)
	r, run := runRank(t, backing.mount, 3, "--fail-fast")
	f := r.open("$LEXFS_DIR/2/lost")
	backing.set(func(op, name string) syscall.Errno {
		if op == "write" && name == "lost" {
			return unix.ENOSPC
		}
		return 0
	})
	_, _ = f.write(1, 0, span), f.sync() // the rank ignores errors, and would wait for orders for ever
	result := run.Wait()
	wantExit(t, result, 1, "as --fail-fast asks", "\n  lost: ")
	if n := strings.Count(result.Stderr, "\nlexfs: error: lost: "); n != 1 {
		t.Errorf("the file has %d plain lines", n)
	}
}

// Each read of the backing fails in turn, whether it is for a call or ahead of one.
func TestAPassingReadErrorFailsOnlyItsCall(t *testing.T) {
	t.Parallel()
	backing := newFlaky(t)
	r, run := runRank(t, backing.mount, 2)
	// Each node reads a small file by itself. The owners load a large one, and read ahead in it.
	for _, size := range []int64{100, 2 * span} {
		for _, flags := range []int{os.O_RDONLY, unix.O_DIRECT} {
			for _, failing := range []int32{1, 2, 3, 9} {
				name := fmt.Sprint("input ", size, flags, failing)
				must(t, os.WriteFile(backing.under+"/"+name, pattern(1, 0, size), 0o644))
				var reads atomic.Int32
				backing.set(func(op, at string) syscall.Errno {
					if op == "read" && at == name && reads.Add(1) == failing {
						return unix.EIO
					}
					return 0
				})
				f, err := r.tryOpen("$LEXFS_DIR/0/"+name, flags)
				must(t, err)
				for off, failed := int64(0), false; off < size; {
					if err := f.read(1, off, min(size-off, extent)); err == nil {
						off += extent
					} else if wantErr(t, name, err, unix.EIO); failed {
						t.Fatalf("%s: a second read failed, at %d", name, off)
					} else {
						failed = true
					}
				}
				if must(t, f.close()); reads.Load() < failing && (size > 100 || failing == 1) {
					t.Errorf("%s: no read met the fault", name)
				}
			}
		}
	}
	r.exit(0)
	wantExit(t, run.Wait(), 0)
	wantSuspects(t, backing.under, nil)
}

func TestShortWritesAreCompleted(t *testing.T) {
	t.Parallel()
	backing := newFlaky(t)
	backing.set(func(op, _ string) syscall.Errno {
		if op == "write" {
			return shortWrite
		}
		return 0
	})
	r, run := runRank(t, backing.mount, 2)
	r.store("$LEXFS_DIR/0/f", 1, span)
	r.exit(0)
	wantExit(t, run.Wait(), 0)
	wantBytes(t, backing.under+"/f", 1, span)
	wantNames(t, backing.under, "f")
}

func TestBackingStalls(t *testing.T) {
	t.Parallel()
	stall := 7 * time.Second // more than twice the peer time-out
	if d, err := time.ParseDuration(os.Getenv("LEXFS_TEST_STALL")); err == nil {
		stall = d
	}
	backing := newFlaky(t)
	r, run := runRank(t, backing.mount, 3, quickDeath, "--memory=2M")
	f := r.open("$LEXFS_DIR/0/f")
	must(t, f.write(1, 0, extent))
	var stalled sync.WaitGroup
	stalled.Add(1)
	resume := sync.OnceFunc(stalled.Done)
	defer resume()
	backing.set(func(string, string) syscall.Errno { stalled.Wait(); return 0 })

	const size = 16 << 20
	written := later(func() error { return f.write(1, extent, size-extent) })
	time.Sleep(stall)
	if len(written) > 0 {
		t.Errorf("more than the job's memory was written during the stall: %v", <-written)
		return
	}
	wantExit(t, jobtest.Lexfs(t, "status", r.dir), 0)
	resume()
	must(t, <-written, f.sync(), f.close())
	r.exit(0)
	wantExit(t, run.Wait(), 0)
	wantBytes(t, backing.under+"/f", 1, size)
}

func smallDisk(t *testing.T, options string) string {
	jobtest.NeedRoot(t)
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	t.Cleanup(func() { jobtest.ForceUnmount(dir) })
	return dir
}

func TestTheDiskFills(t *testing.T) {
	t.Parallel()
	backing := smallDisk(t, "size=4m")
	r, run := runRank(t, backing, 3, "--memory=2M")
	must(t, os.WriteFile(backing+"/ballast", make([]byte, 1<<20), 0o644))
	r.store("$LEXFS_DIR/0/early", 1, span)

	// Together they are far more than the job's memory, which each must therefore give back.
	for i := range 4 {
		f := r.open(fmt.Sprint("$LEXFS_DIR/1/big", i))
		_ = f.write(2, 0, 8<<20)
		wantErr(t, "close", f.close(), unix.ENOSPC)
	}
	must(t, os.Remove(backing+"/ballast"))
	r.store("$LEXFS_DIR/2/late", 3, span)
	r.exit(0)
	wantExit(t, run.Wait(), 1, "big0: ", "big3: ", "no space left")
	wantBytes(t, backing+"/early", 1, span)
	wantBytes(t, backing+"/late", 3, span)
	wantSuspects(t, backing, map[string]string{"big0": "incomplete", "big1": "incomplete", "big2": "incomplete", "big3": "incomplete"})
}

func TestReadOnlyBacking(t *testing.T) {
	t.Parallel()
	backing, state := smallDisk(t, "size=4m"), t.TempDir()
	must(t, os.WriteFile(filepath.Join(backing, "input"), pattern(1, 0, span), 0o644), unix.Mount("", backing, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	wantExit(t, jobtest.Lexfs(t, "run", backing, "--", "true"), 3, "read-only", "--state")

	r, run := runRank(t, backing, 2, "--state", state)
	f, err := r.tryOpen("$LEXFS_DIR/1/input", os.O_RDONLY)
	must(t, err, f.read(1, 0, span))
	r.exit(0)
	if result := run.Wait(); result.Code != 0 || strings.Contains(result.Stderr, "nothing came") {
		t.Errorf("status %d: %s", result.Code, result.Stderr)
	}
	wantNames(t, state, "")
}
