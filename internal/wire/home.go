package wire

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// Node returns this node's index in the job.
func (e *Endpoint) Node() int { return e.cfg.Node }

// Nodes returns how many nodes the job has.
func (e *Endpoint) Nodes() int { return e.cfg.Nodes }

// Home returns the node that keeps the state of something known by a name, an inode number or both.
// Every node gets the same answer, and inode numbers that come at a fixed step are spread evenly.
func (e *Endpoint) Home(name string, ino uint64) int {
	var number [8]byte
	binary.LittleEndian.PutUint64(number[:], ino)
	return int((xxhash.Sum64String(name) ^ xxhash.Sum64(number[:])) % uint64(e.cfg.Nodes))
}
