package shuffle

import (
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
)

// owned is a node's state as an owner of some of a file's extents.
type owned struct {
	attached atomic.Bool // the home knows of this owner
	epoch    atomic.Uint64
	high     atomic.Int64 // the end of the furthest write in this epoch
	modified atomic.Int64
	history  history

	flushedTo atomic.Int64 // past this and the floor, the backing file has nothing of this owner's
	stale     atomic.Bool  // the backing's cache may be from an earlier epoch
	flushed   atomic.Bool  // ever
	unsettled atomic.Bool
	unsynced  atomic.Bool

	storing sync.Mutex // one drain at a time
	closed  bool       // guarded by storing

	dropping sync.Mutex // held while stale is cleared

	opening sync.Mutex
	kept    bool // backing I/O goes through the keeper

	mu      sync.Mutex
	extents map[int64]*extent
	early   map[int64]int // bytes of each extent that were flushed for want of memory
	misses  [64]miss
}

func (o *owned) reset(epoch uint64) {
	o.high.Store(0)
	o.flushedTo.Store(0)
	o.stale.Store(true)
	o.epoch.Store(epoch)
}

// freshen drops the backing's cache if it may be from an earlier epoch. A write needs that too: NFS
// sends a whole page if it has the rest, and a dirty page cannot be dropped.
func (o *owned) freshen(s storage) {
	if !o.stale.Load() {
		return
	}
	o.dropping.Lock()
	defer o.dropping.Unlock()
	if o.stale.Load() {
		s.DropCache()
		o.stale.Store(false)
	}
}

// touch notes a change to the backing file.
func (o *owned) touch() {
	o.flushed.Store(true)
	o.unsettled.Store(true)
	o.unsynced.Store(true)
}

func (o *owned) progress() progress {
	return progress{Epoch: o.epoch.Load(), Size: o.high.Load(), Modified: o.modified.Load()}
}

// attach makes sure that the home will include this owner in drains and truncates.
func (f *file) attach() error {
	if f.owned.attached.Load() {
		return nil
	}
	i, err := homeAttach.ask(f.node, f.id, none{})
	if err == nil {
		f.learn(i)
		f.owned.attached.Store(true)
	}
	return err
}

var messages = sync.Pool{New: func() any { return new(message) }}

// receive decodes a peer's message into m, and returns its file and the number of its packed bytes.
func (n *Node) receive(req *wire.Request, m *message) (*file, int, error) {
	if len(req.Head) < messageHead || !n.isNode(req.From) {
		return nil, 0, errMalformed
	}
	id := binary.LittleEndian.Uint64(req.Head)
	f := n.file(id)
	if f == nil {
		i, err := homeAttach.ask(n, id, none{})
		if err == nil {
			f, err = n.learn(i)
		}
		if err != nil {
			return nil, 0, err
		}
		f.owned.attached.Store(true)
	}
	packed, err := m.decode(req.Head, f.extent)
	for i := 0; i < len(m.fragments) && err == nil; i++ {
		if f.info().Placement.Owner(m.fragments[i].Extent) != n.cfg.Node {
			err = errMalformed
		}
	}
	return f, packed, err
}

func (n *Node) serveWrite(req *wire.Request) ([]byte, error) {
	m := messages.Get().(*message)
	defer messages.Put(m)
	f, packed, err := n.receive(req, m)
	if err != nil {
		return nil, err
	}
	p := payload{parts: req.Payload}
	if p.len() != packed {
		return nil, errMalformed
	}
	out, err := f.apply(req.From, m, p, req)
	return out.encode(), err
}

// apply copies a message's fragments into their extents, one at a time. req is nil for a local write.
func (f *file) apply(from int, m *message, p payload, req *wire.Request) (out outcome, err error) {
	if err := f.attach(); err != nil {
		return out, err
	}
	o := &f.owned
	for i := range m.fragments {
		fr := &m.fragments[i]
		e, err := f.lock(fr.Extent, int(fr.End()), atOnce)
		if e == nil && err == nil {
			e, err = f.waitForMemory(fr, m.flags, &p, req)
		}
		if err != nil {
			return out, f.fail(err)
		}
		if e == nil {
			break
		}
		start := fr.Extent * f.extent
		refused := m.flags&flagAtEnd != 0 && o.high.Load() > start+fr.Runs[0].Off
		if err = f.err(); err == nil && !refused && fr.session != 0 {
			err = f.check(from, fr)
		}
		if err == nil && !refused {
			e.write(fr, &p)
			raise(&o.high, start+fr.End())
			out.done++
		}
		e.unlockAfterWrite()
		if err != nil {
			return out, f.fail(err)
		}
	}
	o.modified.Store(time.Now().UnixNano())
	out.high = o.high.Load()
	return out, nil
}

// waitForMemory locks a fragment's extent once it has a buffer. Payloads that wait here must leave room
// for those that would fill the other extents, so past a limit it drops the payload, and returns nil
// when the sender may try again.
func (f *file) waitForMemory(fr *fragment, flags byte, p *payload, req *wire.Request) (*extent, error) {
	n := f.node
	if req == nil || flags&flagInsist != 0 {
		return f.lock(fr.Extent, int(fr.End()), patiently)
	}
	size := int64((&payload{parts: req.Payload}).len())
	if n.parked.Add(size) <= n.shares.receive/2 {
		defer n.parked.Add(-size)
		return f.lock(fr.Extent, int(fr.End()), patiently)
	}
	n.parked.Add(-size)
	*p = payload{}
	req.Release()
	e, err := f.lock(fr.Extent, int(fr.End()), patiently)
	if e != nil {
		e.mu.Unlock()
	}
	return nil, err
}

func (n *Node) serveRead(req *wire.Request) ([]byte, error) {
	m := messages.Get().(*message)
	defer messages.Put(m)
	f, packed, err := n.receive(req, m)
	if err != nil {
		return nil, err
	}
	into := req.Reply(packed)
	for i := range m.fragments {
		fr := &m.fragments[i]
		if err := f.fetch(fr, m.flags, into[fr.At:fr.At+fr.Len]); err != nil {
			return nil, err
		}
	}
	return outcome{len(m.fragments), f.owned.high.Load()}.encode(), nil
}
