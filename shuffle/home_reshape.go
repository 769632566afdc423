package shuffle

import (
	"errors"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// change is something done to the backing file as a whole, through one node's descriptor.
type change struct {
	ID, Ino   uint64
	Kind      int
	Mode      uint32
	Off, Size int64
}

const (
	changeNothing = iota
	changeSize    // ftruncate to Size
	changeRange   // fallocate Size bytes at Off, with a Mode that alters bytes
	changeTime
)

// measure is the backing file after a change.
type measure struct {
	Size, Modified int64
	Links          uint64
}

func measureOf(st *unix.Stat_t) measure {
	return measure{Size: st.Size, Modified: st.Mtim.Nano(), Links: uint64(st.Nlink)} //nolint:unconvert // 32 bits on arm64
}

func (n *Node) change(_ int, c change) (m measure, err error) {
	d := n.hold(c.Ino)
	defer n.drop(d) //nolint:errcheck // the caller's own hold outlasts this one
	b, f := d.either(), n.file(c.ID)
	if b == nil || f == nil && c.Kind != changeNothing {
		return m, errRetired
	}
	switch c.Kind {
	case changeSize:
		f.owned.touch()
		err = b.Truncate(c.Size)
	case changeRange:
		f.owned.touch()
		err = b.Allocate(c.Mode, c.Off, c.Size)
	case changeTime:
		now := unix.Timespec{Nsec: unix.UTIME_NOW}
		_ = b.Inode().SetTimes(now, now) // a filesystem that refuses has lost no data
	}
	if err != nil {
		return m, err
	}
	st, err := b.Stat()
	return measureOf(&st), err
}

// whileFrozen runs do while no read or write of the file is in progress on any node, and tells every
// member the outcome before any goes on. It needs r.shape.
func (r *record) whileFrozen(do func() error) (err error) {
	frozen := map[int]bool{}
	var nodes []int
	for err == nil {
		// The writes that one round waits for may bring in new owners.
		var more []int
		for _, node := range r.snapshot(anyMember) {
			if !frozen[node] {
				frozen[node], more = true, append(more, node)
			}
		}
		if len(more) == 0 {
			err = do()
			break
		}
		nodes = append(nodes, more...)
		err = each(more, peersAtOnce, func(node int) error {
			return r.hearFrom(node, func() (progress, error) {
				r.mu.Lock()
				i := r.infoFor(node)
				r.mu.Unlock()
				return callFreeze.ask(r.node, node, i)
			})
		})
	}
	r.notify(nodes)
	_ = memberThaw.tell(r, nodes, none{}) // it fails only for the dead
	return err
}

// remeasure starts an epoch from the backing file as it is, seen through a node's descriptor. The
// opener's own first look may be from before the last flush. It needs r.shape.
func (r *record) remeasure(node int) error {
	return r.whileFrozen(func() error {
		r.mu.Lock()
		stored := r.info.Stored
		r.mu.Unlock()
		if !stored {
			return nil // somebody began to write first
		}
		if err := memberTrim.tell(r, r.snapshot(isOwner), math.MaxInt64); err != nil {
			return err
		}
		m, err := callChange.ask(r.node, node, change{ID: r.id, Ino: r.ino})
		if err == nil {
			r.newEpoch(m)
		}
		return err
	})
}

func (r *record) newEpoch(m measure) {
	r.node.homes.caughtUp(r.ino)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.info.Epoch++
	r.info.Size, r.info.Floor, r.info.Stored, r.seen = m.Size, m.Size, true, &m
	r.changed()
}

// reshape truncates the file, or punches or zeroes a range, in order with every node's writes.
func (r *record) reshape(from int, c change) error {
	c.ID, c.Ino = r.id, r.ino
	r.shape.Lock()
	defer r.shape.Unlock()
	if err := r.err(); err != nil {
		return err
	}
	// Ranks all open with O_TRUNC, or all set the size: only the first needs to stop the others.
	if err := r.collect(0); err != nil {
		return r.fail(err)
	}
	size, err := r.size()
	if err != nil {
		return r.fail(err)
	}
	if c.Kind == changeSize && c.Size == size {
		err = r.touch(from)
	} else {
		err = r.whileFrozen(func() error { return r.alter(from, c) })
	}
	if journal := r.node.cfg.Journal; err == nil && journal != nil && c.Kind == changeSize && c.Size == 0 {
		err = journal.Emptied(r.ino)
	}
	return err
}

// touch gives a truncate that changes nothing its effect on the time, on which stamp files rely. Once
// is enough for opens that overlap.
func (r *record) touch(from int) error {
	r.mu.Lock()
	due := !r.touched && r.seen != nil && time.Since(time.Unix(0, r.seen.Modified)).Abs() > 20*time.Millisecond
	r.touched = true
	r.mu.Unlock()
	if !due {
		return nil
	}
	m, err := callChange.ask(r.node, from, change{ID: r.id, Ino: r.ino, Kind: changeTime})
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil && r.seen != nil {
		r.seen = &m
	}
	return err
}

// alter needs the file frozen.
func (r *record) alter(from int, c change) error {
	r.mu.Lock()
	grows := c.Kind == changeSize && c.Size >= r.info.Size
	r.inFlight, r.modified, r.member(from).owner = true, true, true
	owners := r.those(isOwner)
	r.mu.Unlock()
	if err := r.noteOrFail(); err != nil {
		return err
	}
	cuts := c.Kind == changeSize && !grows
	if !grows {
		keep := int64(math.MaxInt64)
		if cuts {
			keep = c.Size
		}
		if err := memberTrim.tell(r, owners, keep); err != nil {
			return r.fail(err)
		}
	}
	m, err := callChange.ask(r.node, from, c)
	switch {
	case err != nil && (cuts || sticks(err)):
		return r.fail(err)
	case err != nil:
		return err
	case c.Kind == changeSize && m.Size != c.Size:
		return r.fail(errors.New("the backing file has another size than it was just given"))
	case !grows:
		r.newEpoch(m)
		return nil
	}
	// Growing changes no byte, so the owners keep what they hold.
	r.node.homes.caughtUp(r.ino)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.info.Size = c.Size; r.seen != nil {
		r.seen = &m
	}
	r.changed()
	return nil
}
