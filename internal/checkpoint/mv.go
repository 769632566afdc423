package checkpoint

import (
	"maps"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/process"
)

// `mv ckpt.5.* keep/` names one checkpoint many times over: as blocks, as a file and as a description. Taken one
// by one, the first renames would split it into a file for each rank and leave the last with nothing to move. Only
// mv's arguments show what is meant. If the final name is among them, the file moves when its turn comes and the
// renames of its blocks do nothing.

// An mv is one run of that command. Mount.mu guards what follows operands.
type mv struct {
	id       process.ID
	operands map[string][]string // the directories in which it was given each last element

	moved  map[string]bool // the final names that it has renamed
	target string          // where it takes the last block to have gone
}

// mvOf returns the mv that a thread belongs to, or nil.
func (m *Mount) mvOf(thread uint32) *mv {
	if v := m.knownMv(thread); v != nil || len(m.arrays) == 0 {
		return v
	}
	operands := m.config.Processes.MvOperands(thread)
	if len(operands) == 0 {
		return nil
	}
	v := &mv{id: m.config.Processes.Describe(thread).ID(), operands: map[string][]string{}, moved: map[string]bool{}}
	for _, operand := range operands {
		v.operands[path.Base(operand)] = append(v.operands[path.Base(operand)], path.Dir(operand))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.mvs, func(_ uint32, old *mv) bool { return !m.config.Processes.Running(old.id) })
	m.mvs[thread] = v
	return v
}

func (m *Mount) knownMv(thread uint32) *mv {
	m.mu.Lock()
	v := m.mvs[thread]
	m.mu.Unlock()
	if v == nil || !m.config.Processes.Running(v.id) {
		return nil
	}
	return v
}

// given reports whether two paths of the mount are both among the operands. Those may reach the mount by any way,
// so only the way from one to the other is compared.
func (v *mv) given(a, b string) bool {
	way, err := filepath.Rel(path.Dir(a), path.Dir(b))
	return v != nil && err == nil && slices.ContainsFunc(v.operands[path.Base(a)], func(dir string) bool {
		return slices.Contains(v.operands[path.Base(b)], path.Join(dir, way))
	})
}

// goesWithFile takes the place of a rename, if its source is a published block whose file the same mv moves.
func (m *Mount) goesWithFile(v *mv, from, to string, found home.LookReply) bool {
	name, ok := m.config.Rules.Match(from)
	if !ok || path.Base(from) != path.Base(to) || !v.given(from, name.File) {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !found.Published && (found.Exists || !v.moved[name.File]) {
		return false
	}
	v.target = to
	return true
}

// StandIn is for a path that does not exist. An mv looks for each name before and after it renames it, so it alone
// is shown an empty file for a block that goes with its checkpoint.
func (m *Mount) StandIn(path string, thread uint32) (st unix.Stat_t, ok bool) {
	v := m.knownMv(thread)
	if v == nil {
		return st, false
	}
	name, block := m.config.Rules.Match(path)
	m.mu.Lock()
	defer m.mu.Unlock()
	return attributes(name, home.LookReply{Mode: 0o600}), path == v.target || block && v.moved[name.File] && v.given(path, name.File)
}
