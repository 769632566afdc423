package home

import (
	"errors"
	"math"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// measure looks at the backing file through a node's descriptor.
func (r *Record) measure(node int, kind proto.ChangeKind) (proto.Measure, error) {
	return r.home.cfg.Members.Alter(node, proto.Change{ID: r.id, Ino: r.ino, Kind: kind})
}

func (r *Record) trimOwners(size int64) error { return r.trim(r.snapshot(r.owners), size) }

func (r *Record) trim(owners []int, size int64) error {
	return each(owners, func(node int) error {
		detached, err := r.home.cfg.Members.Trim(node, r.id, size)
		if detached {
			r.mu.Lock()
			defer r.mu.Unlock()
			delete(r.owners, node)
		}
		return err
	})
}

// whileFrozen runs do while no read or write of the file is in progress on any node. Only a node that has
// the file open can begin one. It needs r.shape.
func (r *Record) whileFrozen(do func() error) error {
	members, frozen := r.home.cfg.Members, r.snapshot(r.opened, r.inState[writing])
	err := each(frozen, func(node int) error {
		p, err := members.Freeze(node, r.tell(node))
		return r.hear(node, p, err)
	})
	if err == nil {
		err = do()
	}
	// A node that goes on sends to the owners, so those still attached must know of the new epoch first.
	r.notify(r.snapshot(r.owners))
	_ = each(frozen, func(node int) error { return members.Thaw(node, r.tell(node)) }) // it fails only for the dead
	return err
}

// remeasure begins an epoch from the backing file as it is. If the file was exclusive and is now to be
// shared, its one owner first flushes what it holds. It needs r.shape.
func (r *Record) remeasure(node int, share bool) error {
	return r.whileFrozen(func() error {
		r.mu.Lock()
		unflushed := r.state == buffered
		r.mu.Unlock()
		if unflushed && !share {
			return nil // somebody began to write first, so the job's own view stands
		}
		if err := r.trimOwners(proto.Unchanged); err != nil {
			return err
		}
		m, err := r.measure(node, proto.ChangeNothing)
		r.mu.Lock()
		if unflushed && err == nil && m.Size < r.info.Size {
			r.mu.Unlock()
			return r.Fail(errors.New("the backing file is shorter than what was just flushed to it"))
		}
		r.info.Exclusive = r.info.Exclusive && (!share || err != nil)
		r.mu.Unlock()
		if err == nil {
			r.home.noteChange(r.ino)
			r.newEpoch(m)
		}
		return err
	})
}

// newEpoch needs that no owner holds anything.
func (r *Record) newEpoch(m proto.Measure) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.info.Epoch++
	r.info.Version++
	r.info.Size, r.info.Start, r.info.Seen = m.Size, m, &m
	if r.state == buffered {
		r.setState(drained)
	}
}

// Reshape truncates the file, or punches or zeroes a range, in order with every node's writes.
func (r *Record) Reshape(from int, c proto.Change) error {
	c.ID, c.Ino = r.id, r.ino
	r.shape.Lock()
	defer r.shape.Unlock()
	if err := r.err(); err != nil {
		return err
	}
	// Ranks all open with O_TRUNC, or all set the size: only the first needs to stop the others.
	if err := r.collect(0); err != nil {
		return r.Fail(err)
	}
	size, err := r.size()
	if err != nil {
		return r.Fail(err)
	}
	if c.Kind == proto.ChangeSize && c.Size == size {
		err = r.touch(from)
	} else {
		err = r.whileFrozen(func() error { return r.alter(from, c) })
		r.announce(proto.Nobody)
	}
	if err == nil && c.Kind == proto.ChangeSize && c.Size == 0 {
		if err = r.setSignalled(false); err == nil {
			err = r.home.cfg.Journal.Emptied(r.ino)
		}
	}
	return err
}

// touch sets the file's time for a truncate that changes nothing, since stamp files rely on that. Once
// is enough for opens that overlap.
func (r *Record) touch(from int) error {
	r.mu.Lock()
	due := !r.touched && r.info.Seen != nil && !isNow(r.info.Seen.Modified)
	r.touched = true
	r.mu.Unlock()
	if !due {
		return nil
	}
	m, err := r.measure(from, proto.ChangeTime)
	if err == nil {
		r.remember(m)
	}
	return err
}

// isNow allows for the kernel's coarse clock, and for Lustre's whole seconds.
func isNow(modified int64) bool {
	then := time.Unix(0, modified)
	return time.Since(then).Abs() <= proto.Tick || then.Equal(time.Now().Truncate(time.Second))
}

// remember keeps a measure that was taken after a change of the job's own, within an epoch.
func (r *Record) remember(m proto.Measure) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.info.Seen != nil {
		r.info.Seen = &m
	}
	r.info.Version++
}

// alter needs the file frozen.
func (r *Record) alter(from int, c proto.Change) error {
	r.mu.Lock()
	grows := c.Kind == proto.ChangeSize && c.Size >= r.info.Size
	if r.state != buffered {
		r.setState(drained)
	}
	r.events++
	r.unsynced[from] = r.events
	r.mu.Unlock()
	if err := r.journal(); err != nil {
		return err
	}
	cuts := c.Kind == proto.ChangeSize && !grows
	if !grows { // growing changes no byte, so the owners keep what they hold
		keep := int64(math.MaxInt64)
		if cuts {
			keep = c.Size
		}
		if err := r.trimOwners(keep); err != nil {
			return r.Fail(err)
		}
	}
	m, err := r.home.cfg.Members.Alter(from, c)
	r.home.noteChange(r.ino)
	switch {
	case err != nil && (cuts || proto.LosesData(err)):
		return r.Fail(err)
	case err != nil:
		return err
	case c.Kind == proto.ChangeSize && m.Size != c.Size:
		return r.Fail(errors.New("the backing file has another size than it was just given"))
	case grows:
		r.mu.Lock()
		r.info.Size = c.Size
		r.mu.Unlock()
		r.remember(m)
	default:
		r.newEpoch(m)
	}
	return nil
}
