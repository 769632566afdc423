// Package locks holds a job's fcntl and flock locks, and keeps two nodes from writing one file through mappings.
//
// A file's locks live at one home, picked by a hash of its key. The table knows nothing of the file's
// bytes, so passthrough files and blocks use it too. Taking a free lock is one message. A request that
// must wait is queued under a ticket, and is then awaited, and perhaps cancelled, by that ticket: a
// cancellation cannot overtake its request.
package locks

import (
	"slices"
	"sync"

	"github.com/lexfs/lexfs/internal/wire"
)

var (
	methodSet    = wire.NewMethod[request, ticket]("lock.set")
	methodAwait  = wire.NewMethod[ticket, wire.None]("lock.await")
	methodCancel = wire.NewMethod[ticket, wire.None]("lock.cancel")
	methodTest   = wire.NewMethod[request, Lock]("lock.test")
	methodClose  = wire.NewMethod[closing, wire.None]("lock.close")
)

// Key names a file: by its backing inode number, or by name if it is a block.
type Key struct {
	Ino  uint64
	Name string
}

// Mode is what a lock lets other owners do.
type Mode uint8

// The modes of a lock.
const (
	Unlock Mode = iota
	Shared
	Exclusive
)

// Lock is a lock or a request for one.
type Lock struct {
	Mode       Mode
	Start, End uint64 // End is the last byte
	Flock      bool   // flock and fcntl locks do not see each other
	Owner      uint64 // the kernel's token for a process or an open file; it means nothing on other nodes
	Handle     uint64 // the open file that it was taken through
	Pid        uint32
}

// Table is one node's way to the job's locks, and the home of its share of them.
type Table struct {
	wire   *wire.Endpoint
	hosted *home

	mu    sync.Mutex
	taken map[Key][]taker // who here may hold locks, so that closing other files costs no message
}

type taker struct{ owner, handle uint64 }

// New registers the table's handlers, so it must be called before the endpoint has peers.
func New(e *wire.Endpoint) *Table {
	h := newHome(e)
	methodSet.Serve(e, h.set)
	methodAwait.Serve(e, h.await)
	methodCancel.Serve(e, h.cancel)
	methodTest.Serve(e, h.test)
	methodClose.Serve(e, h.close)
	m := &mappings{files: map[Key][2]written{}}
	methodStamp.Serve(e, m.stamp)
	methodWriteBack.Serve(e, m.writeBack)
	e.OnDead(h.peerDied)
	return &Table{wire: e, hosted: h, taken: map[Key][]taker{}}
}

func (t *Table) home(k Key) int { return t.wire.Home(k.Name, k.Ino) }

// Try takes, changes or drops a lock, or fails with EAGAIN.
func (t *Table) Try(k Key, l Lock) error { return t.set(request{Key: k, Lock: l}, nil) }

// Wait is Try, but waits for its turn. It fails with EINTR, holding nothing new, if cancel is closed
// first, and with EIO if the home dies or a node that it waits for does.
func (t *Table) Wait(k Key, l Lock, cancel <-chan struct{}) error {
	return t.set(request{Key: k, Lock: l, Wait: true}, cancel)
}

func (t *Table) set(r request, cancel <-chan struct{}) error {
	home := t.home(r.Key)
	queued, err := methodSet.Call(t.wire, home, r)
	if err == nil && queued != 0 {
		err = t.await(home, queued, cancel)
	}
	if err != nil || r.Lock.Mode == Unlock {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if who := (taker{r.Lock.Owner, r.Lock.Handle}); !slices.Contains(t.taken[r.Key], who) {
		t.taken[r.Key] = append(t.taken[r.Key], who)
	}
	return nil
}

func (t *Table) await(home int, queued ticket, cancel <-chan struct{}) error {
	outcome := make(chan error, 1)
	go func() {
		_, err := methodAwait.Call(t.wire, home, queued)
		outcome <- err
	}()
	select {
	case err := <-outcome:
		return err
	case <-cancel:
		// The lock may have been granted meanwhile, so only the wait's own answer counts.
		_, _ = methodCancel.Call(t.wire, home, queued)
		return <-outcome
	}
}

// Test returns a lock that stands in the way of l, or one whose Mode is Unlock. Its Pid is 0 if it is
// held on another node.
func (t *Table) Test(k Key, l Lock) (Lock, error) {
	return methodTest.Call(t.wire, t.home(k), request{Key: k, Lock: l})
}

// Taken reports whether anyone on this node may hold a lock on the file. It sends no message.
func (t *Table) Taken(k Key) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.taken[k]) > 0
}

// Flush is for each close of a descriptor. It drops the closing process's fcntl locks on the file, and
// warns the home that the handle's other locks may be about to go.
func (t *Table) Flush(k Key, handle, owner uint64) error {
	return t.close(closing{Key: k, Handle: handle, Owner: owner})
}

// Release drops the locks that were taken through a handle.
func (t *Table) Release(k Key, handle uint64) error {
	return t.close(closing{Key: k, Handle: handle, Last: true})
}

func (t *Table) close(c closing) error {
	t.mu.Lock()
	takers := t.taken[c.Key]
	concerned := slices.ContainsFunc(takers, func(who taker) bool { return c.drops(who) || who.handle == c.Handle })
	if takers = slices.DeleteFunc(takers, c.drops); len(takers) > 0 {
		t.taken[c.Key] = takers
	} else {
		delete(t.taken, c.Key)
	}
	t.mu.Unlock()
	if !concerned {
		return nil
	}
	_, err := methodClose.Call(t.wire, t.home(c.Key), c)
	return err
}

// request asks for a lock.
type request struct {
	Key  Key
	Lock Lock
	Wait bool
}

// ticket names a queued request at its home. It is never 0.
type ticket uint64

// closing says that a descriptor was closed, or with Last that its handle is gone.
type closing struct {
	Key           Key
	Handle, Owner uint64
	Last          bool
}

func (c closing) drops(who taker) bool {
	if c.Last {
		return who.handle == c.Handle
	}
	return who.owner == c.Owner
}
