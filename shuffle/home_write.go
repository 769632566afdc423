package shuffle

import "time"

// setActive needs r.mu.
func (r *record) setActive(m *member, active bool) {
	if m.active == active {
		return
	}
	if m.active = active; active {
		r.active++
	} else {
		r.active--
	}
	r.changed()
}

// setDirty needs r.mu.
func (r *record) setDirty(m *member, dirty bool) {
	if m.dirty == dirty {
		return
	}
	if m.dirty = dirty; dirty {
		r.dirty++
	} else {
		r.dirty--
	}
}

// handIn takes what a member knows of the size. It needs r.mu.
func (r *record) handIn(p progress) {
	if p.Epoch == r.info.Epoch {
		r.info.Size, r.lastWrite = max(r.info.Size, p.Size), max(r.lastWrite, p.Modified)
	}
}

// activate lets a node write: the journal has the file in flight, and no other node holds a lease.
func (r *record) activate(from int, _ none) (info, error) {
	r.mu.Lock()
	m := r.member(from)
	r.activations++
	m.activations, m.wrote = r.activations, true
	r.inFlight, r.modified, r.info.Stored, r.seen = true, true, false, nil
	r.lastWrite = time.Now().UnixNano()
	r.setDirty(m, true)
	r.setActive(m, true)
	r.mu.Unlock()

	r.noting.Lock()
	r.notify(r.snapshot(func(m *member) bool {
		leased := m.leased && m.opens > 0
		m.leased = false
		return leased
	}))
	r.noting.Unlock()
	_ = r.noteOrFail() // the reply carries any error

	r.mu.Lock()
	defer r.mu.Unlock()
	return r.infoFor(from), nil
}

// clean takes a node's word that it has no dirty handle, and reports whether it had the job's last.
func (r *record) clean(from int, p progress) (last bool, err error) {
	r.mu.Lock()
	m := r.member(from)
	r.handIn(p)
	r.setDirty(m, false)
	r.setActive(m, false)
	r.schedule()
	last = r.dirty == 0
	r.mu.Unlock()
	return last, r.err()
}

// grew takes the news of an fallocate.
func (r *record) grew(from int, p progress) (none, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handIn(p)
	r.member(from).owner = true // it has something to sync
	return none{}, nil
}

// collect has every node that may be writing deliver its batches. Those that are then idle stop
// counting as writers.
func (r *record) collect(patience time.Duration) error {
	deadline := time.Now().Add(patience)
	return each(r.snapshot(isActive), peersAtOnce, func(node int) error {
		return r.hearFrom(node, func() (progress, error) { return memberCollect.ask(r, node, time.Until(deadline)) })
	})
}

// hearFrom takes a writer's answer, unless it has begun to write again since.
func (r *record) hearFrom(node int, ask func() (progress, error)) error {
	r.mu.Lock()
	before := r.activations
	r.mu.Unlock()
	p, err := ask()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handIn(p)
	if m := r.members[node]; m != nil && err == nil && p.Idle && m.activations <= before {
		r.setActive(m, false)
	}
	return err
}

// store drains the file, and makes it durable if asked.
func (r *record) store(durable bool) error {
	round, patience := &r.draining, time.Duration(0)
	if durable {
		round, patience = &r.syncing, syncPatience
	}
	return round.join(func() error {
		r.shape.RLock()
		defer r.shape.RUnlock()
		r.mu.Lock()
		done := !r.inFlight || !durable && r.info.Stored || r.info.Fault != nil
		r.mu.Unlock()
		if done {
			return r.err()
		}
		if err := r.collect(patience); err != nil {
			return r.fail(err)
		}
		r.mu.Lock()
		still, before, owners := r.active == 0, r.activations, r.those(isOwner)
		r.mu.Unlock()
		if err := memberDrain.tell(r, owners, durable); err != nil {
			return r.fail(err)
		}
		r.node.homes.caughtUp(r.ino)
		r.mu.Lock()
		if still && r.activations == before && r.info.Fault == nil {
			r.info.Stored, r.inFlight = true, r.inFlight && !durable
			r.changed()
		}
		r.mu.Unlock()
		return r.noteOrFail()
	})
}

// size returns the file's size with every write that has returned. The owners are asked, not the
// writers, because a write can be read before it returns.
func (r *record) size() (int64, error) {
	r.mu.Lock()
	size, exact := r.info.Size, r.active == 0 || r.info.Fault != nil
	r.mu.Unlock()
	if exact {
		return size, nil
	}
	err := r.sizing.join(func() error {
		return each(r.snapshot(isOwner), peersAtOnce, func(node int) error {
			p, err := memberHigh.ask(r, node, none{})
			r.mu.Lock()
			defer r.mu.Unlock()
			r.handIn(p)
			return err
		})
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.info.Size, err
}

type sizeReply struct {
	Info     info
	Modified int64
}

func (r *record) tellSize(from int, _ none) (sizeReply, error) {
	_, err := r.size()
	r.mu.Lock()
	defer r.mu.Unlock()
	return sizeReply{r.infoFor(from), r.lastWrite}, err
}

// beginAppend waits for its turn, and returns the end of the file.
func (r *record) beginAppend(int, none) (int64, error) {
	select {
	case r.appending <- struct{}{}:
	case <-r.failed: // as it does if the appender before this one dies
		return 0, r.err()
	}
	size, err := r.size()
	if err != nil {
		return 0, r.fail(err)
	}
	return size, nil
}

func (r *record) endAppend(int, none) (none, error) {
	select {
	case <-r.appending:
		return none{}, nil
	default:
		return none{}, errMalformed
	}
}

// endSession has the owners forget a node's ranges. Every node's batches go first: an earlier write
// that was still in one would otherwise land on top of the session's, unnoticed.
func (r *record) endSession(from int, session uint32) (none, error) {
	r.mu.Lock()
	if r.ended == nil {
		r.ended = map[int]uint32{}
	}
	r.ended[from] = max(r.ended[from], session)
	r.mu.Unlock()
	return none{}, r.forgiving.join(func() error {
		r.mu.Lock()
		ended := r.ended
		r.ended = nil
		r.mu.Unlock()
		if ended == nil {
			return r.err()
		}
		err := r.collect(0)
		if err == nil {
			err = memberForgive.tell(r, r.snapshot(isOwner), ended)
		}
		if err != nil {
			return r.fail(err)
		}
		return nil
	})
}

// fallBack gives a session file posix consistency for the rest of its life.
func (r *record) fallBack(int, none) (none, error) {
	for _, step := range []*bool{&r.info.Unbatched, &r.info.Unchecked} {
		r.mu.Lock()
		taken, label := *step || r.retired, r.info.label()
		*step = true
		r.changed()
		r.mu.Unlock()
		if taken {
			break
		}
		r.notify(r.snapshot(anyMember))
		if step == &r.info.Unchecked {
			r.node.cfg.Log.Warn().Str("file", label).Msg("too many scattered writes to check for overlaps: this file now has posix consistency")
		}
	}
	return none{}, nil
}

func (r *record) interrupt(int, none) (none, error) {
	r.mu.Lock()
	path, modified := r.info.Path, r.modified
	r.mu.Unlock()
	if journal := r.node.cfg.Journal; journal != nil && modified {
		r.noting.Lock()
		defer r.noting.Unlock()
		return none{}, journal.Interrupt(r.id, path, r.ino)
	}
	return none{}, nil
}
