package home

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// tidyAfter is how long a closed file stays unsynced, in case it is opened again or removed.
const tidyAfter = time.Second

// Open makes a node a member of an inode's record.
func (h *Home) Open(from int, req proto.OpenRequest) (reply proto.OpenReply, err error) {
	if !proto.Valid(req.Path, req.Placement, h.cfg.Nodes) {
		return reply, proto.ErrMalformed
	}
	var r *Record
	for err = errEnded; errors.Is(err, errEnded); {
		r = h.recordFor(from, &req)
		reply, err = r.open(from, req)
	}
	if reply.Attached && req.Truncates && reply.Info.Size == 0 {
		reply.Truncated = r.Reshape(from, proto.Change{Kind: proto.ChangeSize}) == nil // if not, the opener tries
		reply.Info = r.tell(from)
	}
	reply.Clock, _ = h.readClock(req.Ino)
	reply.MayHaveMoved = reply.Info.Path == req.Path && h.movedSince(req.Ino, req.Clock)
	return reply, err
}

var errEnded = errors.New("the record ended before the open")

func (h *Home) recordFor(from int, req *proto.OpenRequest) *Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r := h.byInode[req.Ino]; r != nil {
		return r
	}
	h.issued++
	r := &Record{
		home: h, id: proto.NewID(h.issued, h.cfg.Node, h.cfg.Nodes), ino: req.Ino, blocks: req.Blocks, first: from,
		members: map[int]*member{}, appending: make(chan struct{}, 1), failed: make(chan struct{}),
		inState: [memberStates]nodes{writing: {}, paused: {}, closed: {}},
		opened:  nodes{}, owners: nodes{}, leased: nodes{}, watching: nodes{}, watchingIfFew: nodes{}, unflushed: nodes{}, unsynced: nodes{},
	}
	r.info = proto.Info{
		ID: r.id, Ino: r.ino, Path: req.Path, Name: req.Name, Placement: req.Placement,
		Exclusive: req.Writes && !req.Blocks, Reader: proto.Nobody, Writer: proto.Nobody, Quiet: true, Stored: true,
	}
	// A file that is only read gets the same owners at every open, so that they find it in their caches.
	if r.info.Placement.First = from; !req.Writes && req.Seen.Size > req.Placement.Extent {
		r.info.Placement.First = h.cfg.Node
	}
	h.byID[r.id], h.byInode[r.ino] = r, r
	return r
}

func (r *Record) open(from int, req proto.OpenRequest) (reply proto.OpenReply, err error) {
	r.shape.RLock()
	if req.Unmeasured {
		err = r.measureFor(from, &req)
	}
	req.Creates = req.Creates && req.Seen.Size == 0
	if err == nil && r.needsEpoch(from, &req) {
		r.shape.RUnlock()
		r.shape.Lock()
		defer r.shape.Unlock()
		err = r.refresh(from, &req)
	} else {
		defer r.shape.RUnlock()
	}

	r.mu.Lock()
	if r.state == retired {
		err = errEnded
	}
	if err != nil {
		r.schedule()
		r.mu.Unlock()
		return reply, err
	}
	isNew := req.Creates && r.state == clean && r.info.Size == 0
	r.admit(from, &req)
	if reply.Attached = r.info.Exclusive && r.opens.All == 1; reply.Attached {
		r.owners[from] = 0
	}
	r.mu.Unlock()
	if req.Creates {
		_ = r.journal() // the reply carries any error
	}
	if isNew { // it may have the inode number of a damaged file that was removed
		_ = r.home.cfg.Journal.Emptied(r.ino) // the file merely stays suspect
	}
	reply.Info, err = r.Watch(from, req.Watch)
	return reply, err
}

// A look is a measure, and the home's clock before it was taken.
type look struct {
	seen  proto.Measure
	clock uint64
}

// measureFor fills in what an opener has not measured. Opens that come together share one look, and the same
// node takes them all, since Lustre answers it from the locks that its first look left.
func (r *Record) measureFor(from int, req *proto.OpenRequest) error {
	r.mu.Lock()
	needless := r.state == retired || r.info.Epoch > 0 && !r.trustsBacking()
	req.Seen = proto.Measure{Size: r.info.Size, Modified: -1} // it matches nothing, should it matter after all
	r.mu.Unlock()
	if needless {
		return nil
	}
	lookFrom := func(node int) (l look, err error) {
		l.clock, _ = r.home.readClock(r.ino)
		l.seen, err = r.measure(node, proto.ChangeNothing)
		return l, err
	}
	l, err := r.looks.Do(proto.None{}, func() (look, error) { return lookFrom(r.first) })
	if err != nil && from != r.first { // it has died, or its own open failed
		l, err = lookFrom(from)
	}
	req.Seen, req.Clock = l.seen, l.clock
	return err
}

// admit counts an open. It needs r.mu.
func (r *Record) admit(from int, req *proto.OpenRequest) {
	m := r.member(from)
	r.touched = r.touched && r.opens.All > 0 || req.Touched
	r.opened[from] = 0
	m.opens.All++
	r.opens.All++
	if req.Writes {
		m.opens.Writers++
		r.opens.Writers++
		if req.Creates && r.state == clean {
			r.setState(synced)
		}
		if r.unlinked && r.info.Path != req.Path { // it has another name, under which it is to be synced
			r.info.Path = req.Path
			r.info.Version++
		}
	}
	reads, writes := req.Access != unix.O_WRONLY, req.Access != unix.O_RDONLY
	if keeps := writes && r.info.Writer == proto.Nobody; keeps || reads && r.info.Reader == proto.Nobody {
		if keeps {
			r.info.Writer = from
		}
		if reads {
			r.info.Reader = from
		}
		r.info.Version++
	}
}

// needsEpoch reports whether an open must begin a new epoch: because a second node comes to an exclusive
// file, or because the backing file may have been changed from outside.
func (r *Record) needsEpoch(from int, req *proto.OpenRequest) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.state == retired || r.info.Fault != nil:
		return false
	case r.info.Epoch == 0 || r.info.Exclusive && from != r.info.Placement.First:
		return true
	}
	return r.trustsBacking() && (r.opens.All == 0 || !r.info.Seen.Matches(req.Seen))
}

// trustsBacking reports whether an open should look for changes from outside: the job is not changing the file
// itself. It is while a checkpoint is open, or a file that has been written and has many writers; each of their
// opens would otherwise stop all the others. It needs r.mu.
func (r *Record) trustsBacking() bool {
	between := r.blocks && r.opens.All > 0 || r.info.Seen == nil && r.opens.Writers > fewNodes
	return r.info.Stored && r.info.Quiet && !between
}

// refresh begins an epoch if one is still needed. It needs r.shape.
func (r *Record) refresh(from int, req *proto.OpenRequest) (err error) {
	r.mu.Lock()
	first, inUse := r.info.Epoch == 0 && r.state != retired, r.opens.All > 0 && r.info.Seen != nil && !r.info.Exclusive
	// Nodes that write a file in turn each have it to themselves.
	takes := req.Writes && !req.Blocks && !r.blocks && r.opens.All == 0 && r.info.Stored
	shares := r.info.Exclusive && from != r.info.Placement.First
	r.mu.Unlock()
	if _, changed := r.home.readClock(r.ino); first && !shares && changed <= req.Clock {
		r.newEpoch(req.Seen) // no flush can have come after the opener's own look
		return nil
	}
	// Ranks that all open with O_TRUNC took their look before the first of them emptied the file. Look
	// again, so that each of them does not stop all the others.
	if inUse && r.needsEpoch(from, req) {
		err = r.measureFor(from, req)
	}
	if err != nil || !r.needsEpoch(from, req) {
		return err
	}
	if err = r.remeasure(from, shares); err == nil && !shares {
		r.announce(proto.Nobody)
	}
	if r.mu.Lock(); err == nil && takes && len(r.owners) == 0 {
		r.info.Exclusive, r.info.Placement.First = true, from
		r.info.Version++
	}
	r.mu.Unlock()
	return err
}

// Attach makes a node an owner, which takes part in truncates and is asked for the size.
func (r *Record) Attach(from int) (proto.Info, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == retired {
		return proto.Info{}, proto.ErrRetired
	}
	r.member(from)
	r.owners[from] = 0
	return r.infoFor(from), nil
}

// Release takes back some of a node's opens.
func (r *Record) Release(from int, opens proto.Opens) error {
	r.mu.Lock()
	m := r.members[from]
	if m == nil || opens.All < 0 || opens.All > m.opens.All || opens.Writers < 0 || opens.Writers > m.opens.Writers {
		r.mu.Unlock()
		return proto.ErrMalformed
	}
	r.release(from, m, opens)
	r.mu.Unlock()
	return r.endIfSynced()
}

// Resume counts again a writer that a node has taken back, and whose descriptor is still open.
func (r *Record) Resume(from int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.members[from]
	if m == nil || m.opens.All == 0 {
		return proto.ErrMalformed
	}
	m.opens.Writers++
	r.opens.Writers++
	return nil
}

// release needs r.mu.
func (r *Record) release(node int, m *member, opens proto.Opens) {
	for _, count := range []*proto.Opens{&m.opens, &r.opens} {
		count.All, count.Writers = count.All-opens.All, count.Writers-opens.Writers
	}
	if m.opens.All == 0 {
		delete(r.opened, node)
		delete(r.watching, node)
		delete(r.watchingIfFew, node)
	}
	r.schedule()
}

func (r *Record) memberDied(node int, cause *proto.Fault) {
	r.mu.Lock()
	m := r.members[node]
	if m == nil {
		r.mu.Unlock()
		return
	}
	_, owner := r.owners[node]
	_, wrote := r.unsynced[node]
	lost := r.state.unsynced() && (owner || wrote || m.state != reading || r.info.Writer == node)
	interrupted := m.opens.Writers > 0
	r.mu.Unlock()
	if lost {
		_ = r.Fail(cause)
	} else if interrupted {
		if err := r.Interrupt(true); err != nil {
			_ = r.Fail(err)
		}
	}
	r.mu.Lock()
	r.setMember(node, reading)
	for _, set := range []nodes{r.owners, r.leased, r.unflushed, r.unsynced} {
		delete(set, node)
	}
	delete(r.members, node)
	r.release(node, m, m.opens)
	r.mu.Unlock()
	_ = r.endIfSynced() // an error sticks to the file
}

// schedule sets the time for what nobody waits for: a background drain, or the record's end. It needs r.mu.
func (r *Record) schedule() {
	after := tidyAfter
	switch {
	case r.state == retired || r.info.Fault != nil && !r.unlinked:
		return
	case r.opens.All == 0 && (!r.state.unsynced() || r.unlinked):
		after = 0
	case r.opens.All > 0 && !r.needsDrain():
		return
	}
	if r.tidy == nil {
		r.tidy = time.AfterFunc(after, func() { r.home.cfg.Tasks.Go(r.tidyUp) })
	} else {
		r.tidy.Reset(after)
	}
}

// needsDrain needs r.mu.
func (r *Record) needsDrain() bool { return r.unclosed() == 0 && r.state == buffered && !r.blocks }

func (r *Record) tidyUp() {
	r.home.tidying <- struct{}{}
	defer func() { <-r.home.tidying }()
	r.mu.Lock()
	drain := r.opens.All > 0 && r.needsDrain()
	r.mu.Unlock()
	if drain {
		_ = r.Store(false) // an error sticks to the file
	} else {
		r.Retire()
	}
}

// Retire syncs a file that nobody has open, and ends its record.
func (r *Record) Retire() {
	r.mu.Lock()
	open, unlinked, keeper := r.opens.All > 0, r.unlinked, max(r.info.Reader, r.info.Writer)
	r.mu.Unlock()
	if open {
		return
	}
	// Drop the bytes only if the file has no links left: the unlink may have removed another file that
	// had just taken its name.
	gone := false
	if unlinked && keeper != proto.Nobody {
		m, err := r.measure(keeper, proto.ChangeNothing)
		gone = err == nil && m.Links == 0 || errors.Is(err, unix.ESTALE) // NFS, if another node removed it
	}
	if !gone && r.Store(true) != nil {
		return
	}

	r.shape.Lock()
	defer r.shape.Unlock()
	r.mu.Lock()
	if r.state == retired || r.opens.All > 0 || r.state.unsynced() && !gone {
		r.mu.Unlock()
		return
	}
	unsynced := r.state.unsynced()
	r.state = retired
	r.mu.Unlock()
	r.notices.Wait()
	h, members := r.home, r.everyMember()
	if unsynced { // a flush that is under way must end before its keeper closes the file
		_ = r.trim(members, 0)
	}
	_ = r.journal()
	_ = each(members, func(node int) error { return h.cfg.Members.Forget(node, r.id) }) // each reports its own errors

	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.byID, r.id)
	delete(h.byInode, r.ino)
}
