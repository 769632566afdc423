package home

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// fileState is how far the job's changes to a file have got. The journal has the file in flight from
// buffered to synced.
type fileState int

const (
	clean    fileState = iota // unchanged; or durable, and closed by its writers
	buffered                  // owners may hold dirty bytes
	drained                   // the backing has everything, but not durably
	synced                    // everything is durable, but writers still have the file open
	retired                   // the record has ended
)

func (s fileState) inFlight() bool { return s != clean && s != retired }
func (s fileState) unsynced() bool { return s == buffered || s == drained }

// memberState is how far one node has got with writing a file.
type memberState int

const (
	reading memberState = iota // it has not written
	writing                    // it may write at any time, and may hold batches
	paused                     // owners have all that it wrote; it has unclosed writes, and asks before the next
	closed                     // it has closed all that it wrote
	memberStates
)

// member is a node that opened the file or owns some of it.
type member struct {
	state      memberState
	activation uint64
	opens      proto.Opens
}

// nodes is a set of members. In some sets each has a reading of Record.events beside it.
type nodes map[int]uint64

func (s nodes) list() []int { return slices.Collect(maps.Keys(s)) }

// Record is a file's state at its home. It lives until nothing is open or unsynced; or to the job's end
// if it has an error.
type Record struct {
	home   *Home
	id     proto.ID
	ino    uint64
	blocks bool // a checkpoint's hidden file, whose completeness is not judged here
	first  int  // the node that opened it first, and measures it for those that did not

	// shape is held to truncate, measure or retire the file, and shared by opens, drains and syncs.
	shape sync.RWMutex
	// journaling is held while the journal and the leases catch up with a new writer.
	journaling sync.Mutex
	journaled  string // the path under which the journal has the file in flight, if it does

	shared        coalesce.Group[operation, proto.None]
	looks         coalesce.Group[proto.None, look]
	announcements coalesce.Group[int, proto.None]
	notices       sync.WaitGroup // one that came after the record's end would bring the file back
	appending     chan struct{}  // full while an append is in progress
	failing       sync.Once
	failed        chan struct{}

	mu      sync.Mutex
	info    proto.Info
	state   fileState
	members map[int]*member
	opens   proto.Opens
	inState [memberStates]nodes

	opened, owners, leased, watching nodes
	watchingIfFew                    nodes // nil once it has had too many
	// The owners that were written to since their last drain or sync, and when that was reported.
	unflushed, unsynced nodes

	events    uint64 // counts activations and reports
	activated uint64 // its reading at the last activation
	drains    int
	lastWrite int64
	tidy      *time.Timer
	touched   bool // one of the opens that now overlap has set the file's time
	signalled bool // the journal has it as interrupted, since it was open at a signal
	unlinked  bool
}

// operation is one that many callers can share.
type operation int

const (
	draining operation = iota
	syncing
	sizing
)

// member needs r.mu.
func (r *Record) member(node int) *member {
	m := r.members[node]
	if m == nil {
		m = &member{}
		r.members[node] = m
	}
	return m
}

// setMember needs r.mu.
func (r *Record) setMember(node int, to memberState) {
	m := r.member(node)
	delete(r.inState[m.state], node)
	if m.state = to; to != reading {
		r.inState[to][node] = 0
	}
	if quiet := len(r.inState[writing]) == 0; quiet != r.info.Quiet {
		r.info.Quiet = quiet
		r.info.Version++
	}
}

// unclosed returns how many members have writes that they have not closed. It needs r.mu.
func (r *Record) unclosed() int { return len(r.inState[writing]) + len(r.inState[paused]) }

// setState needs r.mu. The caller then brings the journal up to date.
func (r *Record) setState(to fileState) {
	if to == synced && (r.opens.Writers == 0 || r.blocks || r.home.ending.Load()) {
		to = clean
	}
	r.state, r.info.Stored = to, to != buffered
	r.info.Version++
}

// endIfSynced takes a synced file out of flight, if its last writer has gone.
func (r *Record) endIfSynced() error {
	r.mu.Lock()
	due := r.state == synced
	if due {
		r.setState(synced)
	}
	r.mu.Unlock()
	if !due {
		return nil
	}
	return r.journal()
}

// snapshot returns the members of some sets.
func (r *Record) snapshot(sets ...nodes) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := nodes{}
	for _, s := range sets {
		maps.Copy(all, s)
	}
	return all.list()
}

func (r *Record) everyMember() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.members))
}

// infoFor returns what a member is to be told, and notes any lease that it gives. It needs r.mu.
func (r *Record) infoFor(node int) proto.Info {
	if r.members[node] != nil && r.info.Quiet {
		r.leased[node] = 0
	}
	return r.info
}

func (r *Record) tell(node int) proto.Info {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.infoFor(node)
}

func each(nodes []int, call func(node int) error) error {
	return parallel.Each(nodes, parallel.Peers, call)
}

// notify tells members the latest. One that cannot be told is dead, which memberDied deals with.
func (r *Record) notify(nodes []int) { r.send(nodes, r.home.cfg.Members.Notify) }

func (r *Record) send(nodes []int, call func(node int, i proto.Info) error) {
	r.mu.Lock()
	if r.state == retired || len(nodes) == 0 {
		r.mu.Unlock()
		return
	}
	r.notices.Add(1)
	r.mu.Unlock()
	defer r.notices.Done()
	_ = each(nodes, func(node int) error { return call(node, r.tell(node)) })
}

func (r *Record) err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.info.Fault == nil {
		return nil
	}
	return r.info.Fault
}

// Fail makes an error stick, and returns the first that did once every member knows of it.
func (r *Record) Fail(err error) error {
	r.failing.Do(func() {
		r.mu.Lock()
		r.info.Fault = proto.AsFault(r.home.cfg.Node, err)
		r.info.Version++
		i, incomplete := r.info, r.state.inFlight()
		r.mu.Unlock()
		close(r.failed)
		r.journaling.Lock()
		r.home.cfg.Lost(&i, incomplete)
		r.journaling.Unlock()
		r.notify(r.everyMember())
	})
	return r.err()
}

// journal brings the journal up to date, and returns the file's error.
func (r *Record) journal() (err error) {
	r.journaling.Lock()
	r.mu.Lock()
	path, failed := r.info.Path, r.info.Fault != nil
	// After a signal the other record keeps it suspect, and says that all that was written is stored.
	if !r.state.inFlight() || r.state == synced && r.signalled {
		path = ""
	}
	r.mu.Unlock()
	switch j := r.home.cfg.Journal; {
	case path == r.journaled || failed:
	case path == "":
		err = j.End(uint64(r.id))
	default:
		err = j.Begin(uint64(r.id), path, r.ino)
	}
	if err == nil && !failed {
		r.journaled = path
	}
	r.journaling.Unlock()
	if err != nil {
		return r.Fail(err)
	}
	return r.err()
}

// Interrupt records that a writer was stopped or signalled, if the job has changed the file.
func (r *Record) Interrupt(stopped bool) (err error) {
	if !stopped {
		r.shape.RLock() // a truncate to nothing withdraws the record
		defer r.shape.RUnlock()
	}
	r.journaling.Lock()
	r.mu.Lock()
	path, changed := r.info.Path, r.state.inFlight()
	r.mu.Unlock()
	if changed {
		err = r.home.cfg.Journal.Interrupt(uint64(r.id), path, r.ino, stopped)
	}
	r.journaling.Unlock()
	if changed && err == nil && !stopped {
		_ = r.setSignalled(true) // an error sticks to the file
	}
	return err
}

func (r *Record) setSignalled(to bool) error {
	r.mu.Lock()
	r.signalled = to
	r.mu.Unlock()
	return r.journal()
}
