package shuffle

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// barrier holds back the calls of one method, once it is armed.
type barrier struct {
	method  string
	armed   atomic.Bool
	waiting atomic.Int32
	lifted  chan struct{}
	lift    func()
}

func newBarrier(method string) *barrier {
	b := &barrier{method: "shuffle." + method, lifted: make(chan struct{})}
	b.lift = sync.OnceFunc(func() { close(b.lifted) })
	return b
}

func (b *barrier) pass(_, _ int, m string) {
	if m == b.method && b.armed.Load() {
		b.waiting.Add(1)
		<-b.lifted
	}
}

func (b *barrier) holds(calls int32) func() bool {
	return func() bool { return b.waiting.Load() >= calls }
}

func inBackground(do func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- do() }()
	return done
}

// A child that inherited the descriptor may close it at the same time as its parent.
func TestEveryCloseOfAHandleWaitsForItsBytes(t *testing.T) {
	const extent = 8 << 10
	batches := newBarrier("WriteBatch")
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: extent, trace: batches.pass})
	h := must(j.nodes[0].Open("f", os.O_RDWR|os.O_CREATE, 0o644, OpenOptions{Blocks: true}))
	batches.armed.Store(true)
	j.write(h, extent, []byte("in a batch"))
	closeAndLook := func() error {
		if err := h.Close(); err != nil || j.nodes[0].Stats().Total.BytesSent > 0 {
			return err
		}
		return errors.New("a close returned before the owner had the bytes")
	}
	child := inBackground(closeAndLook)
	j.eventually("the first close has begun", batches.holds(1))
	parent := inBackground(closeAndLook)
	runtime.Gosched()
	batches.lift()
	j.check(errors.Join(<-child, <-parent))
	j.release(h)
}

func TestWritesRefusedAfterASyncAreRecorded(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10, peerTimeout: 2 * time.Second})
	handles := j.openAll("f")
	home := handles[0].file.id.Home(2)
	h := handles[1-home]
	j.write(h, 0, []byte("the first half"))
	j.check(h.Sync())
	must(h.Size())
	j.kill(home)
	j.eventually("the error sticks", func() bool { return h.file.Err() != nil })
	for range 2 {
		if err := h.Write(layout.Identity, 14, []byte("the second")); !errors.Is(err, unix.EIO) {
			t.Errorf("write: %v", err)
		}
	}
	if err := j.finish(); !j.lists("f") || !slices.Equal(j.journal.failed, []string{"f"}) {
		t.Errorf("the job ended with %v, and the journal has %v failed", err, j.journal.failed)
	}
}

// Each read of the backing fails in turn, whether it is for a call or ahead of one.
func TestAPassingReadErrorFailsOnlyItsCall(t *testing.T) {
	for _, size := range []int{1000, 3 << 20} {
		want := noise(1, size)
		for failing, met := int32(1), true; met; failing++ {
			var reads atomic.Int32
			j := start(t, setup{nodes: 2, memory: 16 << 20, extent: 512 << 10, backingFault: func(_ int, op backing.Op, _ string) error {
				if op == backing.OpRead && reads.Add(1) == failing {
					return unix.EIO
				}
				return nil
			}})
			j.check(os.WriteFile(j.dirs[0]+"/input", want, 0o644))
			h, got, failures := j.open(0, "input", os.O_RDONLY), make([]byte, 10_000), 0
			for off := 0; off < size; {
				n, err := h.Read(layout.Identity, int64(off), got)
				if err != nil {
					if failures++; failures > 1 || !errors.Is(err, unix.EIO) {
						t.Fatalf("failure %d at %d: %v", failures, off, err)
					}
				}
				j.check(differ(got[:n], want[off:off+n]))
				off += n
			}
			j.release(h)
			j.check(j.finish())
			j.close()
			met = reads.Load() >= failing
		}
	}
}

// Each rank has looked at the old file by the time that the first empties it.
func TestRanksThatAllTruncateDoNotEachStopTheOthers(t *testing.T) {
	const nodes = 6
	opens := newBarrier("Open")
	var freezes atomic.Int32
	j := start(t, setup{nodes: nodes, memory: 1 << 20, extent: 8 << 10, trace: func(from, to int, m string) {
		if m == "shuffle.Freeze" {
			freezes.Add(1)
		}
		opens.pass(from, to, m)
	}})
	j.check(os.WriteFile(j.dirs[0]+"/f", []byte("old"), 0o644))
	home, handles := j.nodes[0].cfg.Wire.Home("", must(j.nodes[0].Stat("f")).Ino), make([]*Handle, nodes)
	open := func(node int) (err error) {
		handles[node], err = j.nodes[node].Open("f", os.O_RDWR|os.O_TRUNC, 0, OpenOptions{})
		return err
	}
	opens.armed.Store(true)
	others := inBackground(func() error { return parallel.Each(slices.Delete([]int{0, 1, 2, 3, 4, 5}, home, home+1), nodes, open) })
	j.eventually("the others have looked", opens.holds(nodes-1))
	j.check(open(home))
	opens.lift()
	j.check(<-others)
	if freezes.Load() > 0 {
		t.Error("an open stopped other nodes, though the file had not changed")
	}
	j.release(handles...)
}

func TestAFileIsKnownByTheNameThatItStillHas(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	j.check(os.Mkdir(j.dirs[0]+"/d", 0o755))
	reader := j.open(0, "draft", os.O_RDONLY|os.O_CREATE)
	j.check(j.nodes[0].Link("draft", "d/f"))
	j.check(j.nodes[0].Unlink("draft"))
	h := j.open(1, "d/f", os.O_WRONLY)
	j.write(h, 0, []byte("buffered"))
	j.check(j.nodes[0].Rename("d", "e", 0))
	j.expectStored("e/f", []byte("buffered"))
	j.release(reader, h)
}

func TestAFailedFlushIsKnownEverywhereWithoutASync(t *testing.T) {
	const extent = 8 << 10
	j := start(t, setup{nodes: 4, memory: 1 << 20, extent: extent, backingFault: func(_ int, op backing.Op, _ string) error {
		if op == backing.OpWrite {
			return unix.EDQUOT
		}
		return nil
	}})
	handles := []*Handle{j.open(0, "f", os.O_RDWR|os.O_CREATE), j.open(2, "f", os.O_RDWR)}
	_ = handles[0].Write(layout.Identity, extent, noise(1, extent)) // the flush may fail before this returns
	j.eventually("the other openers know", func() bool { return handles[0].file.Err() != nil && handles[1].file.Err() != nil })
	for i, h := range append(handles, j.open(3, "f", os.O_RDWR)) {
		if err := h.Write(layout.Identity, 0, []byte{1}); !errors.Is(err, unix.EDQUOT) || err.Error() != "node 1: write f: disk quota exceeded" {
			t.Errorf("handle %d: %v", i, err)
		}
	}
	if !slices.Equal(j.journal.failed, []string{"f"}) {
		t.Errorf("the journal has %v failed", j.journal.failed)
	}
}

func TestACachedSizeIsNotBelieved(t *testing.T) {
	const extent = 8 << 10
	t.Setenv("CACHE_SECONDS", "600")
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: extent, dirs: jobtest.Gluster(t, 2)})
	handles, want := j.openAll("log"), []byte(nil)
	for i := range 8 {
		line := noise(uint64(i), extent/2+1)
		h := j.open(i%2, "log", os.O_WRONLY)
		must(h.Append(line))
		j.release(h)
		want = append(want, line...)
		if st := must(j.nodes[1-i%2].Stat("log")); st.Size != int64(len(want)) {
			t.Errorf("the other node sees %d bytes of %d", st.Size, len(want))
		}
	}
	h := j.open(0, "log", os.O_RDONLY)
	j.expect(h, want)
	j.release(append(handles, h)...)
}

// NFS keeps no file for the sake of another node's descriptor.
func TestARemovedFileWhoseHandleIsStaleIsNoLoss(t *testing.T) {
	var removed atomic.Bool
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10, backingFault: func(_ int, op backing.Op, _ string) error {
		if removed.Load() && (op == backing.OpStat || op == backing.OpWrite) {
			return unix.ESTALE
		}
		return nil
	}, background: true})
	h := j.open(0, "scratch", os.O_WRONLY|os.O_CREATE)
	j.check(j.nodes[1].Unlink("scratch"))
	j.write(h, 0, []byte("buffered"))
	removed.Store(true)
	j.release(h)
	j.eventually("its record ends", func() bool { return len(j.nodes[0].allFiles()) == 0 || j.lists("scratch") })
	j.check(j.finish())
}

var askStats = wire.NewMethod[none, counters.Stats]("test.Stats")

func TestStatsFitInAMessageHoweverManyFilesAreOpen(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	n := j.nodes[0]
	for id := range uint64(4000) {
		must(n.learn(proto.Info{ID: proto.ID(id), Ino: id, Path: fmt.Sprintf("%0100d", id), Placement: layout.Striped(8<<10, 2, 0, nil)}))
	}
	askStats.Serve(n.cfg.Wire, func(int, none) (counters.Stats, error) { return n.Stats(), nil })
	if s, err := askStats.Call(j.nodes[1].cfg.Wire, 0, none{}); err != nil || len(s.Files) < 100 {
		t.Errorf("%d files: %v", len(s.Files), err)
	}
}

func TestAHandleThatChangesTheFileAfterFinishIsAWriterAgain(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 1 << 20, extent: 8 << 10})
	h := j.open(1, "f", os.O_RDWR|os.O_CREATE)
	writers := func() int { return must(j.nodes[0].Condition(h.Ino())).Opens.Writers }
	for _, change := range []func() error{
		func() error { return h.Write(layout.Identity, 0, []byte("more")) },
		func() error { return h.Truncate(1) },
	} {
		j.check(errors.Join(h.Sync(), h.Close()))
		h.Finish()
		before := writers()
		if j.check(change()); before != 0 || writers() != 1 {
			t.Errorf("%d writers before the change and %d after it", before, writers())
		}
	}
	j.release(h)
}
