package shuffle

import "time"

const (
	// syncPatience is how long a sync lets other handles go on filling the file's extents.
	syncPatience = 2 * time.Second
	// stillWriting is the longest pause after which a handle counts as one of them.
	stillWriting = 500 * time.Millisecond
)

// Flush is close(2) of one descriptor: the owners have this handle's bytes when it returns. If the
// handle was the job's last dirty one, the file is drained too.
func (h *Handle) Flush() error {
	f := h.file
	h.closing.Lock()
	defer h.closing.Unlock()
	last, err := h.cleanLocked()
	if err == nil && last && !h.blocks && !f.node.cfg.Background {
		err = f.store(false)
	}
	f.mu.Lock()
	h.flushed = true
	f.mu.Unlock()
	return err
}

// Sync is fsync(2): all that any node wrote to the file before the call is durable when it returns.
func (h *Handle) Sync() error {
	f := h.file
	if err := h.clean(); err != nil {
		return err
	}
	if err := f.endSession(); err != nil { // another handle of this node may be the one that wrote
		return err
	}
	if err := f.store(true); err != nil {
		return err
	}
	f.mu.Lock()
	wrote := h.wrote
	f.mu.Unlock()
	if !wrote { // the caller means a new name, a mode, or bytes from before the job
		if err := f.fds.either().Sync(); err != nil {
			return f.failNow(err)
		}
	}
	return nil
}

// Drain has every owner flush what it holds, so that no later flush changes the file's times.
func (h *Handle) Drain() error { return h.file.store(false) }

// Deliver ends this node's session: other nodes see its writes, and may write over them.
func (h *Handle) Deliver() error { return h.file.endSession() }

// Release ends the handle.
func (h *Handle) Release() error {
	if h.released.Swap(true) {
		return nil
	}
	f := h.file
	err := h.Flush()
	h.ahead.drop(f.node)
	f.countHandle(h, false)
	_, _ = homeRelease.ask(f.node, f.id, h.writes) // a dead home has nothing to count
	return err
}

func (f *file) store(durable bool) error {
	if _, err := homeStore.ask(f.node, f.id, durable); err != nil {
		return f.failNow(err)
	}
	return f.err()
}

// clean hands in what the handle wrote.
func (h *Handle) clean() error {
	h.closing.Lock()
	defer h.closing.Unlock()
	_, err := h.cleanLocked()
	return err
}

// cleanLocked also reports whether the handle was the job's last dirty one. It needs h.closing.
func (h *Handle) cleanLocked() (last bool, err error) {
	f := h.file
	f.mu.Lock()
	wasDirty := h.dirty
	if h.dirty && h.writing == 0 {
		h.dirty = false
		f.dirty--
		if f.cleaned != nil {
			close(f.cleaned)
			f.cleaned = nil
		}
	}
	f.mu.Unlock()
	if !wasDirty {
		return false, f.err()
	}
	if err := f.endSession(); err != nil {
		return false, err
	}

	f.talk.Lock()
	defer f.talk.Unlock()
	f.mu.Lock()
	report := f.dirty == 0 && f.announced && f.idle()
	if report {
		f.active, f.announced = false, false
	}
	request := f.progress(report)
	f.mu.Unlock()
	if report {
		if last, err = homeClean.ask(f.node, f.id, request); err != nil {
			return false, f.failNow(err)
		}
	}
	return last, f.err()
}

// idle reports whether the owners have everything that was written here. It needs f.mu.
func (f *file) idle() bool { return f.writing == 0 && f.batch == nil && f.inTransit == 0 }

// progress needs f.mu.
func (f *file) progress(idle bool) progress {
	return progress{Idle: idle, Epoch: f.info().Epoch, Size: f.size.Load(), Modified: f.modified.UnixNano()}
}

// collect delivers this node's batches for the home, after giving its writers some time to finish.
func (f *file) collect(patience time.Duration) (progress, error) {
	f.linger(time.Now().Add(patience))
	err := f.deliver()
	f.mu.Lock()
	defer f.mu.Unlock()
	idle := f.idle()
	f.active = f.active && !idle
	return f.progress(idle), err
}

// linger waits while handles keep writing a file that is large enough for whole extents to matter.
func (f *file) linger(deadline time.Time) {
	for f.size.Load() > f.extent && f.err() == nil {
		var until time.Time
		f.mu.Lock()
		for h := range f.handles {
			last := h.lastWrite
			if h.writing > 0 {
				last = time.Now()
			}
			if h.dirty && last.Add(stillWriting).After(until) {
				until = last.Add(stillWriting)
			}
		}
		if f.cleaned == nil {
			f.cleaned = make(chan struct{})
		}
		cleaned := f.cleaned
		f.mu.Unlock()

		wait := min(time.Until(until), time.Until(deadline))
		if wait <= 0 {
			return
		}
		select {
		case <-cleaned:
		case <-time.After(wait):
		}
	}
}
