package shuffle

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// A sync waits for a handle to write more until it has paused for several times longer than it did before,
// within these bounds.
const shortestPause = 30 * time.Millisecond

var longestPause = 500 * time.Millisecond

// Close is close(2) of one descriptor: the owners have this handle's bytes when it returns. If no other
// handle in the job has unclosed writes, the file is drained too.
func (h *Handle) Close() error {
	f := h.file
	err := h.closeWrites(!h.blocks && !f.node.cfg.Background)
	f.mu.Lock()
	h.justClosed, h.changed = true, false
	f.mu.Unlock()
	return err
}

// Sync is fsync(2): all that any node wrote to the file before the call is durable when it returns.
func (h *Handle) Sync() error {
	f := h.file
	if err := h.closeWrites(false); err != nil {
		return err
	}
	if _, err := f.syncs.Do(false, func() (none, error) { return none{}, f.store(true) }); err != nil {
		return err
	}
	f.mu.Lock()
	state := h.state
	f.mu.Unlock()
	if state != unwritten {
		return nil
	}
	// The caller means a new name, a mode, or bytes from before the job. If the job wrote the file, its owners
	// have just seen to those; and otherwise one sync serves all the handles that the node has open.
	_, err := f.syncs.Do(true, func() (_ none, err error) {
		if f.newHandles.Swap(false) && f.Info().Seen != nil || f.exposed.Load() {
			err = f.inBacking(f.storage.Either().Sync)
		}
		return none{}, err
	})
	if err = cmp.Or(err, f.Err()); err != nil {
		return f.failAndWait(err)
	}
	return nil
}

// Drain has every owner flush what it holds, so that no later flush changes the file's times.
func (h *Handle) Drain() error { return h.file.store(false) }

// Finish follows a close that is known to be the writer's last. If the file is synced and has no other writer,
// it is out of flight when this returns, and not only after Release.
func (h *Handle) Finish() {
	f := h.file
	f.mu.Lock()
	ended := f.endWriter(h)
	f.mu.Unlock()
	f.tellEnded(ended)
}

// resume undoes Finish, for a process that has inherited the handle and changes the file after all.
func (h *Handle) resume() {
	f := h.file
	f.mu.Lock()
	finished := h.finished
	if h.finished = false; finished {
		f.writers++
		f.opens.Writers++
	}
	f.mu.Unlock()
	if finished {
		_, _ = askHome(f, proto.Resume, none{}) // a dead home fails the change itself
	}
}

func (f *file) tellEnded(opens proto.Opens) {
	if opens != (proto.Opens{}) {
		_, _ = askHome(f, proto.Release, opens) // a dead home has nothing to count
	}
}

// Release ends the handle.
func (h *Handle) Release() error {
	if h.released.Swap(true) {
		return nil
	}
	f := h.file
	err := h.Close()
	h.out.stop()
	h.ahead.stop(f.node)
	f.tellEnded(f.remove(h))
	return err
}

func (f *file) store(durable bool) error {
	if _, err := askHome(f, proto.Store, durable); err != nil {
		return f.failAndWait(err)
	}
	return f.Err()
}

// closeWrites delivers what the handle wrote. The node tells the home only of its last such close.
func (h *Handle) closeWrites(drain bool) error {
	f := h.file
	h.closing.Lock()
	defer h.closing.Unlock()
	f.mu.Lock()
	wrote := h.state == unclosed
	f.mu.Unlock()
	if !wrote {
		return f.Err()
	}
	h.out.deliver()

	f.mu.Lock()
	if h.calls == 0 && h.out.pending.Load() == 0 { // otherwise another thread has written since
		h.state = written
		f.unclosed--
		if f.closes != nil {
			close(f.closes)
			f.closes = nil
		}
	}
	last := f.unclosed == 0 && f.state != reading
	if last {
		f.state = closed
	}
	req := proto.CloseRequest{Progress: f.progress(last), Drain: drain && last}
	f.mu.Unlock()
	if err := f.Err(); err != nil {
		return f.failAndWait(err)
	}
	if req.Drained = req.Drain && f.Info().Exclusive; req.Drained { // the home would only call back for this
		if err := f.owned.Drain(false); err != nil {
			return f.failAndWait(err)
		}
	}
	if last || f.Info().Watched {
		if _, err := askHome(f, proto.Close, req); err != nil {
			return f.failAndWait(err)
		}
	}
	return f.Err()
}

// deliver returns when the owners have every write that has returned on this node.
func (f *file) deliver() {
	if f.batches.Load() == 0 {
		return
	}
	for _, h := range f.allHandles() {
		defer h.out.send().wait()
	}
}

func (f *file) allHandles() []*Handle {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Keys(f.handles))
}

// collect delivers this node's batches for the home, after giving its writers some time to finish.
func (f *file) collect(patience time.Duration) (proto.Progress, error) {
	f.awaitWriters(time.Now().Add(patience))
	f.deliver()
	f.mu.Lock()
	defer f.mu.Unlock()
	idle := f.calls == 0 && f.batches.Load() == 0
	if idle && f.state == writing {
		f.state = paused
	}
	return f.progress(idle), f.Err()
}

// awaitWriters waits while handles keep writing a file that is large enough for whole extents to matter.
func (f *file) awaitWriters(deadline time.Time) {
	for f.size.Load() > f.extent && f.Err() == nil {
		var until time.Time
		f.mu.Lock()
		for h := range f.handles {
			last := h.lastWrite
			if h.calls > 0 {
				last = time.Now()
			}
			if done := last.Add(min(shortestPause+4*h.pause, longestPause)); h.state == unclosed && done.After(until) {
				until = done
			}
		}
		if f.closes == nil {
			f.closes = make(chan struct{})
		}
		closes := f.closes
		f.mu.Unlock()

		wait := min(time.Until(until), time.Until(deadline))
		if wait <= 0 {
			return
		}
		select {
		case <-closes:
		case <-time.After(wait):
		}
	}
}
