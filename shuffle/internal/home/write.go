package home

import (
	"maps"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// syncPatience is how long a sync lets other handles go on filling the file's extents.
const syncPatience = 2 * time.Second

// take adds what a member reports to the record. It needs r.mu.
func (r *Record) take(p proto.Progress) {
	if p.Epoch == r.info.Epoch {
		r.info.Size, r.lastWrite = max(r.info.Size, p.Size), max(r.lastWrite, p.Modified)
	}
	r.events++
	for i, eight := range p.Owners {
		for ; eight != 0; eight &= eight - 1 {
			// An owner that is no member has died, and memberDied has judged what was lost with it.
			if owner := 8*i + bits.TrailingZeros8(eight); r.members[owner] != nil {
				r.unflushed[owner], r.unsynced[owner] = r.events, r.events
			}
		}
	}
}

// takeIdle also moves the member to a state, if it is idle and has not begun to write again since.
func (r *Record) takeIdle(node int, p proto.Progress, to memberState) {
	r.take(p)
	if m := r.members[node]; m != nil && p.Idle && p.Activation == m.activation && m.state != reading && m.state < to {
		r.setMember(node, to)
	}
}

// Activate lets a node write: the journal has the file in flight, and no node holds a lease.
func (r *Record) Activate(from int, p proto.Progress) (proto.Info, error) {
	r.mu.Lock()
	r.take(p)
	r.member(from).activation, r.activated = p.Activation, r.events
	r.info.Seen, r.lastWrite = nil, time.Now().UnixNano()
	r.setMember(from, writing)
	r.setState(buffered)
	r.mu.Unlock()

	r.journaling.Lock() // a second writer must also wait until the leases are back
	r.mu.Lock()
	var holders []int
	for node := range r.leased {
		// A node with no open gets the latest when it opens, and the writer gets it in the reply.
		if node != from && r.members[node].opens.All > 0 {
			holders = append(holders, node)
		}
	}
	_, held := r.leased[from]
	if clear(r.leased); held { // the reply may be late, so the next writer must not count on it
		r.leased[from] = 0
	}
	r.mu.Unlock()
	r.notify(holders)
	r.journaling.Unlock()
	_ = r.journal() // the reply carries any error
	return r.tell(from), nil
}

// Close takes a writer's close. After the job's last, it drains the file if asked to.
func (r *Record) Close(from int, req proto.CloseRequest) error {
	r.mu.Lock()
	r.takeIdle(from, req.Progress, closed)
	if m := r.members[from]; req.Drained && r.info.Exclusive && m != nil && m.activation == req.Progress.Activation {
		delete(r.unflushed, from)
	}
	r.schedule()
	last := r.unclosed() == 0
	r.mu.Unlock()
	r.announce(from)
	if last && req.Drain {
		return r.Store(false)
	}
	return r.err()
}

// collect has every node that may be writing deliver its batches. Those that are then idle are paused.
func (r *Record) collect(patience time.Duration) error {
	deadline := time.Now().Add(patience)
	return each(r.snapshot(r.inState[writing]), func(node int) error {
		p, err := r.home.cfg.Members.Collect(node, r.id, time.Until(deadline))
		return r.hear(node, p, err)
	})
}

func (r *Record) hear(node int, p proto.Progress, err error) error {
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.takeIdle(node, p, paused)
	}
	return err
}

// Store drains the file, and makes it durable if asked.
func (r *Record) Store(durable bool) error {
	op := draining
	if durable {
		op = syncing
	}
	_, err := r.shared.Do(op, func() (proto.None, error) { return proto.None{}, r.store(durable) })
	return err
}

func (r *Record) store(durable bool) error {
	r.shape.RLock()
	defer r.shape.RUnlock()
	due, to, patience := r.unflushed, drained, time.Duration(0)
	if durable {
		due, to, patience = r.unsynced, synced, syncPatience
	}
	r.mu.Lock()
	done := !r.state.unsynced() || r.state == to || r.info.Fault != nil
	r.mu.Unlock()
	if done {
		return r.err()
	}
	if err := r.collect(patience); err != nil {
		return r.Fail(err)
	}
	r.mu.Lock()
	quiet, began, owners, turn := r.info.Quiet, r.events, due.list(), r.drains
	r.drains++
	r.mu.Unlock()
	if len(owners) > 0 {
		// The owners take turns to lead, or ranks that sync one by one would cost the home ranks times owners.
		slices.Sort(owners)
		turn %= len(owners)
		owners[0], owners[turn] = owners[turn], owners[0]
		if err := r.home.cfg.Members.Drain(owners, r.id, durable); err != nil {
			return r.Fail(err)
		}
	}
	r.home.noteChange(r.ino)
	r.mu.Lock()
	for _, set := range []nodes{r.unflushed, due} {
		maps.DeleteFunc(set, func(_ int, reported uint64) bool { return reported <= began })
	}
	// A sync that ran beside this drain may have got further.
	if quiet && r.activated <= began && r.info.Fault == nil && r.state.unsynced() {
		r.setState(to)
	}
	r.mu.Unlock()
	return r.journal()
}

// size returns the file's size with every write that has returned.
func (r *Record) size() (size int64, err error) {
	r.mu.Lock()
	exact := r.info.Quiet || r.info.Fault != nil
	r.mu.Unlock()
	if !exact {
		_, err = r.shared.Do(sizing, func() (proto.None, error) { return proto.None{}, r.askEnds() })
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.info.Size, err
}

// askEnds asks the writers. If one is in the middle of a write it asks the owners too, because a write can be
// read before it returns.
func (r *Record) askEnds() error {
	var busy atomic.Bool
	ask := func(node int) error {
		p, err := r.home.cfg.Members.End(node, r.id)
		if p.Busy {
			busy.Store(true)
		}
		return r.hear(node, p, err)
	}
	writers := r.snapshot(r.inState[writing])
	if err := each(writers, ask); err != nil || !busy.Load() {
		return err
	}
	slices.Sort(writers)
	return each(slices.DeleteFunc(r.snapshot(r.owners), func(node int) bool {
		_, asked := slices.BinarySearch(writers, node)
		return asked
	}), ask)
}

// Size tells a member the exact size.
func (r *Record) Size(from int) (proto.SizeReply, error) {
	_, err := r.size()
	r.mu.Lock()
	defer r.mu.Unlock()
	return proto.SizeReply{Info: r.infoFor(from), Modified: r.lastWrite}, err
}

// BeginAppend waits for the appends before it, and returns the end of the file.
func (r *Record) BeginAppend() (int64, error) {
	select {
	case r.appending <- struct{}{}:
	case <-r.failed: // as it does if the appender before this one dies
		return 0, r.err()
	}
	size, err := r.size()
	if err != nil {
		return 0, r.Fail(err)
	}
	return size, nil
}

// EndAppend lets the next append begin.
func (r *Record) EndAppend() error {
	select {
	case <-r.appending:
		return nil
	default:
		return proto.ErrMalformed
	}
}
