package checkpoint

import (
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/process"
)

// This file keeps track of the processes that write: whose close counts, and who wrote a rank's block last time.

// holders are the processes whose descriptors keep an open file unfinished: the one that opened it, and those
// that have written to it. The kernel tells of every close of every copy of a descriptor, such as a child's when
// it starts another program, and not which is the last. Mount.mu guards the fields.
type holders struct {
	path   string
	pids   []int // with 0 for one that cannot be seen from here
	closed bool
}

func (m *Mount) hold(path string, opener int) *holders {
	h := &holders{path: path, pids: []int{opener}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.holders[path] = append(m.holders[path], h)
	return h
}

func (m *Mount) addHolder(h *holders, thread uint32) {
	pid := m.config.Processes.Pid(thread)
	m.mu.Lock()
	defer m.mu.Unlock()
	if h.closed = false; !slices.Contains(h.pids, pid) {
		h.pids = append(h.pids, pid)
	}
}

func (m *Mount) unhold(h *holders) {
	m.mu.Lock()
	defer m.mu.Unlock()
	remove(m.holders, h.path, h)
}

// remove takes a value out of a list in a map, and the list too if that empties it.
func remove[K, V comparable](lists map[K][]V, key K, value V) {
	if lists[key] = slices.DeleteFunc(lists[key], func(v V) bool { return v == value }); len(lists[key]) == 0 {
		delete(lists, key)
	}
}

// closing reports whether a thread that closes a descriptor is a holder's, and if so whether it was their last.
func (m *Mount) closing(h *holders, thread uint32) (holder, last bool) {
	closer := m.config.Processes.Pid(thread)
	m.mu.Lock()
	pids := slices.Clone(h.pids)
	m.mu.Unlock()
	if closer != 0 && !slices.Contains(pids, closer) && !slices.Contains(pids, 0) {
		return false, false
	}
	for _, pid := range pids {
		// Its descriptors do not show which open file they belong to, so allow one for each of its others.
		others := m.otherOpens(h, pid)
		id := pid
		if pid == closer {
			id = int(thread) // the first thread of a process may have exited
		}
		if n := m.config.Processes.Descriptors(id, h.path); n > others && n > m.otherOpens(h, pid) {
			return true, false
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	h.closed = true
	return true, true
}

func (m *Mount) otherOpens(h *holders, pid int) (n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, other := range m.holders[h.path] {
		if other != h && !other.closed && slices.Contains(other.pids, pid) {
			n++
		}
	}
	return n
}

// maxTurns is for how many names a process's blocks are counted.
const maxTurns = 16

type rankOfRule struct {
	rule int
	rank int64
}

// A pastWriter is the process on this node that last wrote a block of some rank.
type pastWriter struct {
	line  []process.ID
	turns []turns // the latest last
}

// turns counts the blocks that a process has begun under one name.
type turns struct {
	file  string
	count int
}

// launch returns the name of a caller's launch, if that can write a whole checkpoint by itself. Smaller launches
// may make one between them.
func (b *Block) launch() string {
	if l := b.caller.Launch; l.Ranks >= b.name.Array.Ranks() {
		return l.Name
	}
	return ""
}

// origin compares the handle's process with the last writer of a rank.
func (b *Block) origin(rank int64) home.Origin {
	m, line := b.mount, b.caller.Line
	o := home.Origin{Launch: b.launch(), Line: line}
	if len(line) == 0 {
		return o
	}
	m.mu.Lock()
	last := m.lineage[rankOfRule{b.target.Key.Rule, rank}]
	m.mu.Unlock()
	if o.New = slices.IndexFunc(line, func(id process.ID) bool { return slices.Contains(last.line, id) }); o.New < 0 {
		o.New = home.Unrelated
	}
	if i := slices.IndexFunc(last.turns, func(t turns) bool { return t.file == b.name.File }); i >= 0 && o.New == 0 {
		o.Turn = last.turns[i].count
	}
	o.Replaces = o.New > 0 && len(last.line) > 0 && !m.config.Processes.Running(last.line[0])
	return o
}

// remember makes the handle's process the last writer of a rank.
func (b *Block) remember(rank int64, o home.Origin, fresh bool) {
	m, key, now := b.mount, rankOfRule{b.target.Key.Rule, rank}, turns{b.name.File, o.Turn}
	if fresh || now.count == 0 {
		now.count++
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	var others []turns
	if o.New == 0 {
		others = slices.DeleteFunc(slices.Clone(m.lineage[key].turns), func(t turns) bool { return t.file == now.file })
	}
	m.lineage[key] = pastWriter{o.Line, append(others[max(0, len(others)+1-maxTurns):], now)}
}
