package locks

import (
	"fmt"
	"sync"
	"syscall"

	"github.com/lexfs/lexfs/internal/wire"
)

// The kernel writes a shared mapping back in whole pages. If another node has changed the file since those
// pages were read, they would undo that change. The daemon is not told of a mapping, so it cannot be locked
// out in advance. Each write-back is checked instead, against the other nodes' since the file was opened.

var (
	methodStamp     = wire.NewMethod[wire.None, Stamp]("mapping.stamp")
	methodWriteBack = wire.NewMethod[writeBack, wire.None]("mapping.writeback")
)

// A Stamp is a moment in the order of the write-backs that one home has allowed.
type Stamp uint64

type writeBack struct {
	Key    Key
	Opened Stamp
}

// Stamp returns the present moment, for a file that is being opened and may be mapped. If its home is dead
// it returns the earliest one, and WriteBack will fail.
func (t *Table) Stamp(k Key) Stamp {
	now, _ := methodStamp.Call(t.wire, t.home(k), wire.None{})
	return now
}

// WriteBack comes before a mapping's pages are written. It fails if another node has written the file
// through a mapping since it was opened here.
func (t *Table) WriteBack(k Key, opened Stamp) error {
	_, err := methodWriteBack.Call(t.wire, t.home(k), writeBack{k, opened})
	return err
}

// mappings is a home's record of the write-backs of its files.
type mappings struct {
	mu    sync.Mutex
	now   Stamp
	files map[Key][2]written // the latest, and the latest by any other node than its
}

type written struct {
	node int
	when Stamp
}

func (m *mappings) stamp(int, wire.None) (Stamp, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.now, nil
}

func (m *mappings) writeBack(from int, r writeBack) (wire.None, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	latest := m.files[r.Key]
	other := latest[0]
	if other.node == from {
		other = latest[1]
	}
	if other.when > r.Opened {
		return wire.None{}, fmt.Errorf("nodes %d and %d both wrote it through shared mappings, and the pages of node %d were dropped, "+
			"since they could undo the other's; write it with pwrite or MPI-IO instead: %w", other.node, from, from, syscall.EIO)
	}
	m.now++
	m.files[r.Key] = [2]written{{from, m.now}, other}
	return wire.None{}, nil
}
