package shuffle

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// The stages of a node's life.
const (
	running = iota
	stopped
	finishing
	finished // a peer that goes now takes nothing with it
)

// releaseGrace is how long a closed handle's release may take to arrive. Nobody waits for it, so it
// can come after the unmount that follows the close.
const releaseGrace = 500 * time.Millisecond

// refuseWrites lets a checkpoint's home go on to publish it after its own mount has gone.
func (n *Node) refuseWrites(blocks bool) error {
	if stage := n.stage.Load(); stage == running || blocks && stage == stopped {
		return nil
	}
	return fmt.Errorf("node %d has left the job: %w", n.cfg.Node, unix.EROFS)
}

// SyncAll makes all of the job's data durable. It fails if any file has failed.
func (n *Node) SyncAll() error { return errors.Join(n.SyncEverything(), n.lost()) }

// SyncOwn makes durable the files that were written on this node.
func (n *Node) SyncOwn() error {
	return n.eachFile(func(f *file) error {
		f.mu.Lock()
		wrote := f.state != reading
		f.mu.Unlock()
		if !wrote && !f.storage.Unsynced() {
			return nil
		}
		if _, err := askHome(f, proto.Store, true); err != nil && !errors.Is(err, unix.EIDRM) {
			return &fs.PathError{Op: "sync", Path: f.Info().Label(), Err: f.failAndWait(err)}
		}
		return nil
	})
}

// openWriters returns the file's handles that are open for writing, and whether any may just have been closed.
func (f *file) openWriters() (handles []*Handle, closing bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for h := range f.handles {
		if h.writes && !h.blocks {
			handles, closing = append(handles, h), closing || h.justClosed
		}
	}
	return handles, closing
}

// Writers returns the files that are open for writing on this node.
func (n *Node) Writers() []string {
	paths := map[string]bool{}
	for _, f := range n.allFiles() {
		if handles, _ := f.openWriters(); len(handles) > 0 {
			paths[f.Info().Label()] = true
		}
	}
	return slices.Sorted(maps.Keys(paths))
}

// MarkInterrupted records as interrupted the files that the job changed and this node has open for writing.
func (n *Node) MarkInterrupted() error {
	deadline := time.Now().Add(releaseGrace)
	return n.eachFile(func(f *file) error {
		handles, closing := f.openWriters()
		for closing && time.Now().Before(deadline) {
			time.Sleep(releaseGrace / 100)
			handles, closing = f.openWriters()
		}
		if len(handles) == 0 {
			return nil
		}
		return f.interrupt(n.stage.Load() != running)
	})
}

// Stop is the first round of leaving: this node takes no more writes, and the owners have those that
// it took. It goes on serving its peers.
func (n *Node) Stop() error {
	n.stage.CompareAndSwap(running, stopped)
	delivered := n.eachFile(func(f *file) error {
		f.gate.Lock()
		f.gate.Unlock() //nolint:staticcheck // only waits for the writes in progress
		handles, _ := f.openWriters()
		for _, h := range handles {
			_ = h.closeWrites(false) // its error is the file's
		}
		f.deliver()
		return f.Err()
	})
	return errors.Join(delivered, n.MarkInterrupted())
}

// Finish is the second round, for when every live node has stopped: all that this node holds or is the
// home of is made durable. No node may close before all have finished.
func (n *Node) Finish() error {
	n.stage.Store(finishing)
	n.home.Finish()
	_ = n.eachFile(func(f *file) error { // every error sticks to its file, and so is in lost
		if n.onLustre() && f.unsynced() {
			_, _ = askHome(f, proto.Store, true) // so that one node commits for all
		}
		return f.owned.Drain(true)
	})
	n.stage.Store(finished)
	return n.lost()
}
