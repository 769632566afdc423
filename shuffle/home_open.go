package shuffle

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/layout"
)

// tidyAfter is how long a closed file stays unsynced, in case it is opened again or removed.
const tidyAfter = time.Second

type openRequest struct {
	Ino        uint64
	Path, Name string
	Placement  layout.Placement // used if this is the first open
	Seen       measure
	Access     int // of the opener's descriptor
	Writes     bool
	Blocks     bool
	Anew       bool // the opener made the file, or empties it
}

func (n *Node) openRecord(from int, req openRequest) (info, error) {
	if !backing.Confined(req.Path) || req.Placement.Nodes != n.cfg.Nodes || req.Placement.Check() != nil {
		return info{}, errMalformed
	}
	for {
		if i, retired, err := n.ensureRecord(&req).open(from, &req); !retired {
			return i, err
		}
	}
}

func (n *Node) ensureRecord(req *openRequest) *record {
	h := &n.homes
	h.mu.Lock()
	defer h.mu.Unlock()
	r := h.inodes[req.Ino]
	if r == nil {
		h.issued++
		r = &record{
			node: n, id: h.issued*uint64(n.cfg.Nodes) + uint64(n.cfg.Node), ino: req.Ino, blocks: req.Blocks,
			members: map[int]*member{}, appending: make(chan struct{}, 1), failed: make(chan struct{}),
		}
		r.info = info{
			ID: r.id, Ino: r.ino, Path: req.Path, Name: req.Name, Placement: req.Placement,
			Reader: nobody, Writer: nobody, Quiet: true, Stored: true,
		}
		h.ids[r.id], h.inodes[r.ino] = r, r
	}
	return r
}

func (r *record) open(from int, req *openRequest) (i info, retired bool, err error) {
	r.shape.RLock()
	if r.outdated(req) {
		r.shape.RUnlock()
		r.shape.Lock()
		defer r.shape.Unlock()
		err = r.refresh(from, req)
	} else {
		defer r.shape.RUnlock()
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.retired || err != nil {
		r.schedule()
		return i, r.retired, err
	}
	m := r.member(from)
	r.touched = r.touched && r.opens > 0
	m.opens++
	r.opens++
	if req.Writes {
		m.writers++
		r.modified = r.modified || req.Anew
		if r.unlinked && r.info.Path != req.Path { // it has another name, under which it is to be synced
			r.info.Path = req.Path
			r.changed()
		}
	}
	reads, writes := req.Access != unix.O_WRONLY, req.Access != unix.O_RDONLY
	if keeps := writes && r.info.Writer == nobody; keeps || reads && r.info.Reader == nobody {
		if keeps {
			r.info.Writer = from
		}
		if reads {
			r.info.Reader = from
		}
		r.changed()
	}
	return r.infoFor(from), false, nil
}

// refresh starts an epoch if the record is outdated. It needs r.shape.
func (r *record) refresh(from int, req *openRequest) (err error) {
	r.mu.Lock()
	measured := r.opens > 0 && r.seen != nil
	r.mu.Unlock()
	// Ranks that all open with O_TRUNC have looked before the first did it. Each must not stop the others.
	if measured && r.outdated(req) {
		req.Seen, err = callChange.ask(r.node, from, change{ID: r.id, Ino: r.ino})
	}
	if err != nil || !r.outdated(req) {
		return err
	}
	return r.remeasure(from)
}

// outdated reports whether the backing file may have been changed from outside since the last open.
func (r *record) outdated(req *openRequest) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.retired || !r.info.Stored || r.active > 0 || r.info.Fault != nil {
		return false
	}
	return r.opens == 0 || r.seen == nil || r.seen.Size != req.Seen.Size || r.seen.Modified != req.Seen.Modified
}

func (r *record) attach(from int, _ none) (info, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.retired {
		return info{}, errRetired
	}
	r.member(from).owner = true
	return r.infoFor(from), nil
}

func (r *record) release(from int, writer bool) (none, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.members[from]
	if m == nil || m.opens == 0 {
		return none{}, errMalformed
	}
	m.opens--
	r.opens--
	if writer {
		m.writers--
	}
	r.schedule()
	return none{}, nil
}

func (r *record) memberDied(node int, cause *fault) {
	r.mu.Lock()
	m := r.members[node]
	lost := m != nil && r.inFlight && (m.owner || m.wrote || r.info.Writer == node)
	r.mu.Unlock()
	if lost {
		_ = r.fail(cause)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if m != nil {
		r.setDirty(m, false)
		r.setActive(m, false)
		r.opens -= m.opens
		delete(r.members, node)
		r.schedule()
	}
}

// schedule sets the time for what nobody waits for: a background drain, or the record's end. It needs r.mu.
func (r *record) schedule() {
	after := tidyAfter
	switch {
	case r.retired || r.info.Fault != nil && !r.unlinked:
		return
	case r.opens == 0 && (!r.inFlight || r.unlinked):
		after = 0
	case r.opens > 0 && !r.needsDrain():
		return
	}
	if r.tidy == nil {
		r.tidy = time.AfterFunc(after, func() { r.node.spawn(r.tidyUp) })
	} else {
		r.tidy.Reset(after)
	}
}

// needsDrain needs r.mu.
func (r *record) needsDrain() bool { return r.dirty == 0 && !r.info.Stored && !r.blocks }

func (r *record) tidyUp() {
	r.node.homes.tidying <- struct{}{}
	defer func() { <-r.node.homes.tidying }()
	r.mu.Lock()
	drain := r.opens > 0 && r.needsDrain()
	r.mu.Unlock()
	if drain {
		_ = r.store(false) // an error sticks to the file
	} else {
		r.retire()
	}
}

// retire syncs a file that nobody has open, and ends its record.
func (r *record) retire() {
	r.mu.Lock()
	open, unlinked, keeper := r.opens > 0, r.unlinked, max(r.info.Reader, r.info.Writer)
	r.mu.Unlock()
	if open {
		return
	}
	// The word of an unlink is not enough to throw bytes away: the name may have just changed hands.
	gone := false
	if unlinked && keeper != nobody {
		m, err := callChange.ask(r.node, keeper, change{ID: r.id, Ino: r.ino})
		gone = err == nil && m.Links == 0 || errors.Is(err, unix.ESTALE) // NFS, if another node removed it
	}
	if !gone && r.store(true) != nil {
		return
	}

	r.shape.Lock()
	defer r.shape.Unlock()
	r.mu.Lock()
	if r.retired || r.opens > 0 || r.inFlight && !gone {
		r.mu.Unlock()
		return
	}
	dirty, members := r.inFlight, r.those(anyMember)
	r.retired, r.inFlight = true, false
	r.mu.Unlock()
	r.notices.Wait()
	if dirty {
		_ = memberTrim.tell(r, members, 0) // a flush must not outlast its keeper
		_ = r.noteOrFail()
	}
	_ = memberForget.tell(r, members, none{}) // each reports its own errors

	h := &r.node.homes
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.ids, r.id)
	delete(h.inodes, r.ino)
}
