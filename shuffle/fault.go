package shuffle

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// maxCauses bounds what is kept for one path, which may fail again and again.
const maxCauses = 4

// Report records a failure that must fail the job.
func (n *Node) Report(path string, cause error) {
	f := proto.AsFault(n.cfg.Node, cause)
	n.mu.Lock()
	failure := counters.Failure{Path: path, Node: f.Node, Cause: f.Cause}
	known := slices.Contains(n.failures[path], failure)
	if !known && len(n.failures[path]) < maxCauses {
		n.failures[path] = append(n.failures[path], failure)
	}
	n.mu.Unlock()
	if !known && f.Node == n.cfg.Node {
		n.cfg.Log.Error().Str("file", path).Str("cause", f.Cause).Msg("data may be lost")
	}
	if !known && n.cfg.OnFailure != nil {
		n.cfg.OnFailure(failure)
	}
}

// ReportIncomplete is Report for a file that lexfs check must not vouch for.
func (n *Node) ReportIncomplete(path string, cause error) {
	st, err := n.cfg.Backing.Stat(path)
	n.lose(&proto.Info{ID: markID(st.Ino), Path: path, Ino: st.Ino, Fault: proto.AsFault(n.cfg.Node, cause)}, err == nil)
}

// MarkInFlight is for a caller that makes a file wrong for a while. The journal has it in flight until end is called.
func (n *Node) MarkInFlight(path string) (end func(), err error) {
	st, err := n.cfg.Backing.Stat(path)
	if err != nil {
		return nil, err
	}
	id := uint64(markID(st.Ino))
	end = func() { _ = n.cfg.Journal.End(id) } // the file merely stays suspect
	if err := n.cfg.Journal.Begin(id, path, st.Ino); err != nil {
		end()
		return nil, err
	}
	return end, nil
}

// markID keeps those two apart in the journal from every record that a home makes.
func markID(ino uint64) proto.ID { return proto.ID(ino | 1<<63) }

// Failures returns the files whose data may be lost, as far as this node knows.
func (n *Node) Failures() []counters.Failure {
	n.mu.Lock()
	defer n.mu.Unlock()
	var all []counters.Failure
	for _, path := range slices.Sorted(maps.Keys(n.failures)) {
		all = append(all, n.failures[path]...)
	}
	return all
}

func (n *Node) lost() error {
	var errs []error
	for _, f := range n.Failures() {
		errs = append(errs, fmt.Errorf("%s: node %d: %s", f.Path, f.Node, f.Cause))
	}
	return errors.Join(errs...)
}

// lose reports a file's fault, and puts it in the journal if the file may be incomplete.
func (n *Node) lose(i *proto.Info, incomplete bool) {
	n.Report(i.Label(), i.Fault)
	if !incomplete {
		return
	}
	if err := n.cfg.Journal.Fail(uint64(i.ID), i.Path, i.Ino, i.Fault.Error()); err != nil {
		n.cfg.Log.Warn().Err(err).Str("file", i.Label()).Msg("could not record why the file is incomplete")
	}
}

// Err returns the error that has stuck to the file.
func (f *file) Err() error {
	if cause := f.fault.Load(); cause != nil {
		return cause
	}
	return nil
}

// Fail makes an error stick to the file on every node, and returns the first that did. It does not
// wait for the home, because a flush must not.
func (f *file) Fail(err error) error {
	cause := proto.AsFault(f.node.cfg.Node, err)
	if f.stick(cause) {
		f.node.Report(f.Info().Label(), cause)
		f.node.tasks.Go(f.tellFault)
	}
	return f.Err()
}

// failAndWait is Fail for a caller that can wait until every node knows.
func (f *file) failAndWait(err error) error {
	err = f.Fail(err)
	f.tellFault()
	return err
}

func (f *file) tellFault() {
	_, _ = askHome(f, proto.Fail, *f.fault.Load()) // without a home, every member fails by itself
}

// refused notes that a change to the file was not made, and returns why. When a home dies, a file that
// was synced has lost nothing until a later change is refused. Only this node can record that.
func (f *file) refused(err error) error {
	n, i := f.node, *f.Info()
	if i.Fault = f.fault.Load(); i.Fault != nil && n.cfg.Wire.Dead(f.id.Home(n.cfg.Nodes)) && !f.unsynced() {
		f.orphaned.Do(func() { n.lose(&i, true) })
	}
	return err
}

// unsynced reports whether this node has seen writes that it does not know to be durable.
func (f *file) unsynced() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state == writing || f.storage.Unsynced() || !f.Info().Stored
}

// stick sets the error on this node. What the node holds is stored if it can be, and freed.
func (f *file) stick(cause *proto.Fault) bool {
	if !f.fault.CompareAndSwap(nil, cause) {
		return false
	}
	f.node.tasks.Go(func() {
		_ = f.owned.Drain(true) // the file has an error already
		f.owned.Discard(0)
	})
	return true
}

func (n *Node) peerDied(peer int) {
	cause := proto.AsFault(n.cfg.Node, fmt.Errorf("the daemon of node %d is gone, with whatever it had not stored", peer))
	for _, f := range n.allFiles() {
		if f.id.Home(n.cfg.Nodes) == peer {
			if f.unsynced() && n.stage.Load() != finished {
				n.Report(f.Info().Label(), cause)
			}
			f.stick(cause)
			f.thaw()
		}
	}
	n.home.MemberDied(peer, cause)
}
