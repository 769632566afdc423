package shuffle

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
)

// maxCauses bounds what is kept for one path, which may fail again and again.
const maxCauses = 4

// fault is the error that sticks to a file.
type fault struct {
	Node  int
	Errno uint16 // not a syscall.Errno, which CBOR cannot carry
	Cause string
}

func (f *fault) Error() string { return fmt.Sprintf("node %d: %s", f.Node, f.Cause) }
func (f *fault) Unwrap() error { return syscall.Errno(f.Errno) }

// asFault keeps only the errnos that mean lost data to a caller. It might retry on EINTR or EAGAIN.
func (n *Node) asFault(err error) *fault {
	var f *fault
	if errors.As(err, &f) {
		return f
	}
	f = &fault{Node: n.cfg.Node, Errno: uint16(syscall.EIO), Cause: err.Error()}
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG} {
		if errors.Is(err, errno) {
			f.Errno = uint16(errno)
		}
	}
	return f
}

// sticks tells a failure of the storage from a mere refusal of what was asked.
func sticks(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Report records a failure that must fail the job.
func (n *Node) Report(path string, cause error) {
	f := n.asFault(cause)
	n.mu.Lock()
	failure := Failure{Path: path, Node: f.Node, Cause: f.Cause}
	known := slices.Contains(n.failures[path], failure)
	if !known && len(n.failures[path]) < maxCauses {
		n.failures[path] = append(n.failures[path], failure)
	}
	n.mu.Unlock()
	if !known && f.Node == n.cfg.Node {
		n.cfg.Log.Error().Str("file", path).Str("cause", f.Cause).Msg("data may be lost")
	}
}

// Failures returns the files whose data may be lost, as far as this node knows.
func (n *Node) Failures() []Failure {
	n.mu.Lock()
	defer n.mu.Unlock()
	var all []Failure
	for _, path := range slices.Sorted(maps.Keys(n.failures)) {
		all = append(all, n.failures[path]...)
	}
	return all
}

// err returns the file's sticky error.
func (f *file) err() error {
	if cause := f.fault.Load(); cause != nil {
		return cause
	}
	return nil
}

// fail makes an error stick to the file on every node, and returns the first that did. It does not
// wait for the home, because a flush must not.
func (f *file) fail(err error) error {
	cause := f.node.asFault(err)
	if f.stick(cause) {
		f.node.Report(f.info().label(), cause)
		f.node.spawn(func() { f.tellFault() })
	}
	return f.err()
}

// failNow is fail for a caller that can wait until every node knows.
func (f *file) failNow(err error) error {
	err = f.fail(err)
	f.tellFault()
	return err
}

// refused notes that a change to the file was not made, and returns why. A home's death loses nothing
// of a file that was synced, until that happens; and then only this node can record it.
func (f *file) refused(err error) error {
	n, cause := f.node, f.fault.Load()
	if cause != nil && n.cfg.Wire.Dead(n.homeOfID(f.id)) && !f.unsynced() {
		f.orphaned.Do(func() {
			n.Report(f.info().label(), cause)
			n.recordFailure(f.info(), cause)
		})
	}
	return err
}

func (n *Node) recordFailure(i *info, cause *fault) {
	if n.cfg.Journal == nil {
		return
	}
	if err := n.cfg.Journal.Fail(i.ID, i.Path, i.Ino, cause.Error()); err != nil {
		n.cfg.Log.Warn().Err(err).Str("file", i.label()).Msg("could not record why the file is incomplete")
	}
}

func (f *file) tellFault() {
	_, _ = homeFail.ask(f.node, f.id, *f.fault.Load()) // without a home, every member fails by itself
}

// stick sets the error on this node. What the node holds is stored if it can be, and freed.
func (f *file) stick(cause *fault) bool {
	if !f.fault.CompareAndSwap(nil, cause) {
		return false
	}
	f.node.spawn(func() {
		_ = f.drain(true) // the file has an error already
		f.discard(0)
	})
	return true
}

func (n *Node) peerDied(peer int) {
	cause := n.asFault(fmt.Errorf("the daemon of node %d is gone, with whatever it had not stored", peer))
	for _, f := range n.allFiles() {
		if n.homeOfID(f.id) == peer {
			if f.unsynced() && !n.complete.Load() {
				n.Report(f.info().label(), cause)
			}
			f.stick(cause)
			f.thaw()
		}
	}
	_ = each(n.homes.all(), filesAtOnce, func(r *record) error { r.memberDied(peer, cause); return nil })
}
