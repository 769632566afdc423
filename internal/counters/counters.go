// Package counters holds the figures and the failures that a daemon reports. Their JSON keys are public.
package counters

import "time"

// Counters is what one node did, for one file or for all.
type Counters struct {
	WritesIn       int64 `json:"writes_in"`
	WritesClaimed  int64 `json:"writes_claimed"` // of WritesIn, those that lay in a claim and joined a batch
	BytesIn        int64 `json:"bytes_in"`
	ViewBytes      int64 `json:"view_bytes"` // of BytesIn, those that came with a rule's or the interposer's view
	WritesOut      int64 `json:"writes_out"`
	BytesOut       int64 `json:"bytes_out"`
	PartialFlushes int64 `json:"partial_flushes"` // extents flushed early for want of memory
	BytesSpilled   int64 `json:"bytes_spilled"`
	Reads          int64 `json:"reads"`
	BytesRead      int64 `json:"bytes_read"`
	Loads          int64 `json:"loads"`
	BytesLoaded    int64 `json:"bytes_loaded"`
	BytesSent      int64 `json:"bytes_sent"`

	// Times are summed over calls that may overlap.
	Busy       time.Duration `json:"busy_ns"`     // inside write calls
	Exchange   time.Duration `json:"exchange_ns"` // waiting for other owners
	MemoryWait time.Duration `json:"memory_wait_ns"`
	Backing    time.Duration `json:"backing_ns"`
}

// Add adds o to c.
func (c *Counters) Add(o Counters) {
	c.WritesIn += o.WritesIn
	c.WritesClaimed += o.WritesClaimed
	c.BytesIn += o.BytesIn
	c.ViewBytes += o.ViewBytes
	c.WritesOut += o.WritesOut
	c.BytesOut += o.BytesOut
	c.PartialFlushes += o.PartialFlushes
	c.BytesSpilled += o.BytesSpilled
	c.Reads += o.Reads
	c.BytesRead += o.BytesRead
	c.Loads += o.Loads
	c.BytesLoaded += o.BytesLoaded
	c.BytesSent += o.BytesSent
	c.Busy += o.Busy
	c.Exchange += o.Exchange
	c.MemoryWait += o.MemoryWait
	c.Backing += o.Backing
}

// FileStats is one node's share of the work on one file. ID is the same on every node.
type FileStats struct {
	ID    uint64    `json:"id"`
	Path  string    `json:"path"`
	Size  int64     `json:"size"` // as far as this node knows
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
	Counters
}

// Stats is a snapshot of one node.
type Stats struct {
	Memory     int64         `json:"memory"`
	MemoryUsed int64         `json:"memory_used"`
	OpenFiles  int           `json:"open_files"`
	Total      Counters      `json:"total"`
	Files      []FileStats   `json:"files"`   // the latest of those in use and of the large ones
	SentTo     map[int]int64 `json:"sent_to"` // bytes written to each other node
}

// Failure is a file whose data may be lost.
type Failure struct {
	Path  string `json:"path"`
	Node  int    `json:"node"`
	Cause string `json:"cause"`
}
