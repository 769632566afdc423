package shuffle

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// homes is the records of which this node is the home.
type homes struct {
	tidying chan struct{} // bounds the syncs that nobody waits for

	mu      sync.Mutex
	ids     map[uint64]*record
	inodes  map[uint64]*record
	issued  uint64
	changed [251]time.Time // by inode number: when a backing file last caught up with its record
}

func (h *homes) init() {
	h.ids, h.inodes, h.tidying = map[uint64]*record{}, map[uint64]*record{}, make(chan struct{}, filesAtOnce/2)
}

func (h *homes) byID(id uint64) *record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ids[id]
}

func (h *homes) byInode(ino uint64) *record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.inodes[ino]
}

func (h *homes) all() []*record {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.ids))
}

// changedAt needs h.mu.
func (h *homes) changedAt(ino uint64) *time.Time { return &h.changed[ino%uint64(len(h.changed))] }

func (h *homes) caughtUp(ino uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	*h.changedAt(ino) = time.Now()
}

// record is a file's state at its home. It lives until nothing is open, dirty or unsynced; or to the
// job's end if it has an error.
type record struct {
	node    *Node
	id, ino uint64

	// shape is held to truncate, measure or retire the file, and shared by opens, drains and syncs.
	shape sync.RWMutex
	// noting is held while the journal and the leases catch up with a new writer.
	noting sync.Mutex
	noted  string // the path under which the journal has the file in flight, if it does

	draining, syncing, sizing, forgiving round

	notices   sync.WaitGroup // one that came after the record's end would bring the file back
	appending chan struct{}  // full while an append is in progress
	failing   sync.Once
	failed    chan struct{}

	mu          sync.Mutex
	info        info
	members     map[int]*member
	opens       int
	dirty       int // members with dirty handles
	active      int // members that may be writing
	activations uint64
	inFlight    bool // something is not durable
	lastWrite   int64
	seen        *measure // the backing file, if nothing was written since it was measured
	ended       map[int]uint32
	tidy        *time.Timer

	blocks, modified, touched, unlinked, retired bool
}

// member is a node that opened the file or owns some of it.
type member struct {
	opens, writers int
	owner, wrote   bool
	dirty, active  bool
	activations    uint64
	leased         bool // it may believe that the file is quiet
}

// member needs r.mu.
func (r *record) member(node int) *member {
	m := r.members[node]
	if m == nil {
		m = &member{}
		r.members[node] = m
	}
	return m
}

// those returns the members that pass a test. It needs r.mu.
func (r *record) those(test func(*member) bool) (nodes []int) {
	for node, m := range r.members {
		if test(m) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func (r *record) snapshot(test func(*member) bool) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.those(test)
}

func anyMember(*member) bool  { return true }
func isOwner(m *member) bool  { return m.owner }
func isWriter(m *member) bool { return m.writers > 0 }
func isActive(m *member) bool { return m.active }

// changed follows every change to r.info, but for a growing size. It needs r.mu.
func (r *record) changed() {
	r.info.Version++
	r.info.Quiet = r.active == 0
}

// infoFor returns what a member is to be told. It needs r.mu.
func (r *record) infoFor(node int) info {
	if m := r.members[node]; m != nil && r.info.Quiet {
		m.leased = true
	}
	return r.info
}

// notify tells members the latest. One that cannot be told is dead, which is dealt with elsewhere.
func (r *record) notify(nodes []int) {
	r.mu.Lock()
	if r.retired {
		r.mu.Unlock()
		return
	}
	r.notices.Add(1)
	r.mu.Unlock()
	defer r.notices.Done()
	_ = each(nodes, peersAtOnce, func(to int) error {
		r.mu.Lock()
		i := r.infoFor(to)
		r.mu.Unlock()
		_, err := callNotice.ask(r.node, to, i)
		return err
	})
}

func (r *record) err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.info.Fault == nil {
		return nil
	}
	return r.info.Fault
}

// fail makes an error stick, and returns the first that did once every member knows of it.
func (r *record) fail(err error) error {
	r.failing.Do(func() {
		n, cause := r.node, r.node.asFault(err)
		r.mu.Lock()
		r.info.Fault = cause
		r.changed()
		i, members := r.info, r.those(anyMember)
		incomplete := r.inFlight || r.modified && len(r.those(isWriter)) > 0 // their next writes are refused
		r.mu.Unlock()
		close(r.failed)
		n.Report(i.label(), cause)
		if incomplete {
			r.noting.Lock()
			n.recordFailure(&i, cause)
			r.noting.Unlock()
		}
		r.notify(members)
	})
	return r.err()
}

// note brings the journal up to date. It needs r.noting.
func (r *record) note() (err error) {
	r.mu.Lock()
	path, failed := r.info.Path, r.info.Fault != nil
	if !r.inFlight {
		path = ""
	}
	r.mu.Unlock()
	switch journal := r.node.cfg.Journal; {
	case journal == nil || path == r.noted || failed:
		return nil
	case path == "":
		err = journal.End(r.id)
	default:
		err = journal.Begin(r.id, path, r.ino)
	}
	if err == nil {
		r.noted = path
	}
	return err
}

func (r *record) noteOrFail() error {
	r.noting.Lock()
	err := r.note()
	r.noting.Unlock()
	if err != nil {
		return r.fail(err)
	}
	return r.err()
}

// round lets many callers share one run of an operation that began after they all called.
type round struct {
	running sync.Mutex
	mu      sync.Mutex
	next    *result
}

type result struct {
	done chan struct{}
	err  error
}

func (r *round) join(do func() error) error {
	r.mu.Lock()
	if res := r.next; res != nil {
		r.mu.Unlock()
		<-res.done
		return res.err
	}
	res := &result{done: make(chan struct{})}
	r.next = res
	r.mu.Unlock()

	r.running.Lock()
	defer r.running.Unlock()
	r.mu.Lock()
	r.next = nil
	r.mu.Unlock()
	res.err = do()
	close(res.done)
	return res.err
}
