package home

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

const nodeCount, ino = 4, 77

// world is the members and the journal of one home. It logs what the home asks of them.
type world struct {
	*testing.T
	home *Home

	mu       sync.Mutex
	log      []string
	progress [nodeCount]proto.Progress // what each member answers
	size     int64                     // of the backing file
	during   map[string]func() error   // by log entry
}

func run(t *testing.T, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		var tasks parallel.Tasks
		defer tasks.Close()
		w := &world{T: t, during: map[string]func() error{}}
		w.home = New(Config{Nodes: nodeCount, Members: w, Journal: journal{w}, Tasks: &tasks, Lost: func(_ *proto.Info, incomplete bool) {
			_ = w.did("lost incomplete=%v", incomplete)
		}})
		test(w)
	})
}

func (w *world) did(format string, args ...any) error {
	w.mu.Lock()
	entry := fmt.Sprintf(format, args...)
	w.log = append(w.log, entry)
	during := w.during[entry]
	delete(w.during, entry)
	w.mu.Unlock()
	if during != nil {
		return during()
	}
	return nil
}

// expect takes the log, which must be these steps in order. The entries of one step may come in any order.
func (w *world) expect(steps ...string) {
	w.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	var want []string
	for _, step := range steps {
		entries := strings.Split(step, ", ")
		if end := len(want) + len(entries); end <= len(w.log) {
			slices.Sort(w.log[len(want):end])
		}
		want = append(want, entries...)
	}
	if !slices.Equal(w.log, want) {
		w.Fatalf("the home did\n%q, not\n%q", w.log, want)
	}
	w.log = nil
}

func (w *world) forgetLog() { w.log = nil }

func (w *world) check(err error) {
	if w.Helper(); err != nil {
		w.Fatal(err)
	}
}

func (w *world) Notify(node int, _ proto.Info) error  { return w.did("notify %d", node) }
func (w *world) Changed(node int, _ proto.Info) error { return w.did("changed %d", node) }
func (w *world) Damaged(uint64) bool                  { return false }
func (w *world) Thaw(node int, _ proto.Info) error    { return w.did("thaw %d", node) }
func (w *world) Forget(node int, _ proto.ID) error    { return w.did("forget %d", node) }

func (w *world) Trim(node int, _ proto.ID, to int64) (bool, error) {
	return false, w.did("trim %d to %d", node, to)
}

func (w *world) Drain(owners []int, _ proto.ID, sync bool) error {
	return each(owners, func(node int) error { return w.did("drain %d %v", node, sync) })
}

func (w *world) Freeze(node int, _ proto.Info) (proto.Progress, error) {
	return w.progress[node], w.did("freeze %d", node)
}

func (w *world) Collect(node int, _ proto.ID, _ time.Duration) (proto.Progress, error) {
	p := w.progress[node]
	return p, w.did("collect %d", node)
}

func (w *world) End(node int, _ proto.ID) (proto.Progress, error) {
	return proto.Progress{Epoch: w.progress[node].Epoch, Size: w.progress[node].Size}, w.did("end %d", node)
}

func (w *world) Alter(node int, c proto.Change) (proto.Measure, error) {
	if c.Kind == proto.ChangeSize {
		w.size = c.Size
		return proto.Measure{Size: w.size, Links: 1}, w.did("truncate %d", node)
	}
	return proto.Measure{Size: w.size, Links: 1}, w.did("measure %d", node)
}

type journal struct{ *world }

func (j journal) Begin(uint64, string, uint64) error           { return j.did("journal begin") }
func (j journal) End(uint64) error                             { return j.did("journal end") }
func (j journal) Fail(uint64, string, uint64, string) error    { return j.did("journal fail") }
func (j journal) Interrupt(uint64, string, uint64, bool) error { return j.did("journal interrupt") }
func (j journal) Emptied(uint64) error                         { return j.did("journal emptied") }

func (w *world) open(node int, writes bool) (*Record, proto.Info) {
	w.Helper()
	reply, err := w.home.Open(node, proto.OpenRequest{
		Ino: ino, Path: "f", Placement: layout.Striped(4096, nodeCount, node, nil), Seen: proto.Measure{Size: w.size}, Access: unix.O_RDWR, Writes: writes,
	})
	w.check(err)
	r, err := w.home.Record(reply.Info.ID)
	w.check(err)
	return r, reply.Info
}

// shared returns a file that nodes 0 and 1 have open for writing, and of which every node is an owner.
func (w *world) shared() *Record {
	r, _ := w.open(0, true)
	w.open(1, true)
	for node := range nodeCount {
		_, err := r.Attach(node)
		w.check(err)
	}
	w.forgetLog()
	return r
}

// write has a node begin to write, up to some size and to some owners, and then be idle.
func (w *world) write(r *Record, node int, size int64, owners byte) proto.Progress {
	p := &w.progress[node]
	p.Activation++
	i, err := r.Activate(node, proto.Progress{Activation: p.Activation})
	w.check(err)
	p.Epoch, p.Size, p.Idle, p.Owners = i.Epoch, size, true, []byte{owners}
	return *p
}

func TestAnOpenAsksNothingBackUnlessItsLookMayBeStale(t *testing.T) {
	run(t, func(w *world) {
		r, _ := w.open(1, false)
		w.open(2, false)
		w.expect()
		w.check(errors.Join(r.Release(1, proto.Opens{All: 1}), r.Release(2, proto.Opens{All: 1})))
		time.Sleep(time.Millisecond)
		w.expect("forget 1, forget 2")

		w.home.noteChange(ino)
		w.open(1, false)
		w.expect("measure 1")
	})
}

func TestTheLifeOfAWrittenFile(t *testing.T) {
	run(t, func(w *world) {
		r := w.shared()
		first := w.write(r, 0, 100, 0b0100)
		w.expect("notify 1", "journal begin")
		second := w.write(r, 1, 200, 0b1000)
		w.expect("notify 0") // it may not have had its reply yet
		w.check(r.Close(0, proto.CloseRequest{Progress: first, Drain: true}))
		w.expect()
		w.check(r.Close(1, proto.CloseRequest{Progress: second, Drain: true}))
		w.expect("drain 2 false, drain 3 false")
		w.check(r.Store(true))
		w.expect("drain 2 true, drain 3 true")
		w.check(r.Release(0, proto.Opens{All: 1, Writers: 1}))
		w.expect()
		w.check(r.Release(1, proto.Opens{All: 1, Writers: 1}))
		time.Sleep(time.Millisecond)
		w.expect("journal end", "forget 0, forget 1, forget 2, forget 3")
	})
}

func TestALateCloseDoesNotEndTheNextWriting(t *testing.T) {
	run(t, func(w *world) {
		r := w.shared()
		late := w.write(r, 0, 100, 0b0001)
		w.write(r, 0, 300, 0b0010)
		w.forgetLog()
		w.check(r.Close(0, proto.CloseRequest{Progress: late, Drain: true}))
		w.expect()
		if reply, err := r.Size(1); err != nil || reply.Info.Quiet || reply.Info.Size != 300 {
			w.Errorf("%+v: %v", reply.Info, err)
		}
	})
}

func TestAWriteDuringASyncLeavesTheFileUnsynced(t *testing.T) {
	run(t, func(w *world) {
		r := w.shared()
		w.write(r, 0, 100, 0b0100)
		w.during["drain 2 true"] = func() error {
			return r.Close(1, proto.CloseRequest{Progress: w.write(r, 1, 200, 0b0100)})
		}
		w.check(r.Store(true))
		w.forgetLog()
		w.check(r.Store(true))
		w.expect("drain 2 true")
	})
}

func TestATruncateStopsTheOpenersAndTrimsBeforeItCuts(t *testing.T) {
	run(t, func(w *world) {
		r := w.shared()
		w.write(r, 0, 100, 0b0001)
		w.forgetLog()
		w.check(r.Reshape(1, proto.Change{Kind: proto.ChangeSize, Size: 10}))
		w.expect("collect 0", "freeze 0, freeze 1", "trim 0 to 10, trim 1 to 10, trim 2 to 10, trim 3 to 10", "truncate 1",
			"notify 0, notify 1, notify 2, notify 3", "thaw 0, thaw 1")
		w.check(r.Reshape(0, proto.Change{Kind: proto.ChangeSize, Size: 10}))
		w.expect("measure 0")
	})
}

func TestASecondNodeEndsExclusiveOwnership(t *testing.T) {
	run(t, func(w *world) {
		r, before := w.open(2, true)
		_, _ = r.Attach(2)
		w.write(r, 2, 100, 0b0100)
		w.forgetLog()
		w.size = 100
		_, after := w.open(3, false)
		w.expect("freeze 2", "trim 2 to -1", "measure 3", "notify 2", "thaw 2")
		if before.Owner(1) != 2 || after.Owner(1) != 3 || after.Epoch <= before.Epoch || after.Start.Size != 100 {
			w.Errorf("from %+v to %+v", before, after)
		}
	})
}

func TestADeathFailsOnlyWhatWasNotDurable(t *testing.T) {
	for synced, want := range map[bool][]string{false: {"lost incomplete=true", "notify 0, notify 1, notify 2, notify 3"}, true: {"journal interrupt"}} {
		run(t, func(w *world) {
			r := w.shared()
			if w.write(r, 0, 100, 0b0010); synced {
				w.check(r.Store(true))
			}
			w.forgetLog()
			w.home.MemberDied(1, proto.AsFault(0, errors.New("gone")))
			w.expect(want...)
		})
	}
}

func TestAWatcherHearsOfEachStartAndClose(t *testing.T) {
	run(t, func(w *world) {
		r := w.shared()
		_, _ = r.Watch(1, proto.WatchAlways)
		for _, begin := range [][]string{{"notify 1", "journal begin"}, {"notify 1"}} {
			p := w.write(r, 0, 100, 0b0001)
			w.expect(begin...)
			w.check(r.Close(0, proto.CloseRequest{Progress: p}))
			w.expect("changed 1")
			w.check(r.Store(true))
			w.expect("drain 0 true")
		}
	})
}

func TestALateNoticeDoesNotBringAFileBack(t *testing.T) {
	run(t, func(w *world) {
		r, _ := w.open(1, false)
		w.during["notify 1"] = func() error {
			w.check(r.Release(1, proto.Opens{All: 1}))
			time.Sleep(time.Minute)
			return w.did("notified")
		}
		w.check(w.home.Moved(proto.Move{Ino: ino, To: "g"}))
		w.expect("notify 1", "notified", "forget 1")
	})
}
