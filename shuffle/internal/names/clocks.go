package names

import "sync/atomic"

// Clocks is what a node has heard of every home's clock, which ticks when one of its files changes.
type Clocks struct {
	moments atomic.Uint64
	heard   []atomic.Pointer[reading] // by node
}

type reading struct{ clock, moment uint64 }

// Now returns a new moment in this node's own order of events.
func (c *Clocks) Now() uint64 { return c.moments.Add(1) }

// Before returns what had been heard of a home's clock before a moment, or 0 if that has been replaced since.
// A stat that began after the moment has seen every change that the home made up to that reading.
func (c *Clocks) Before(moment uint64, home int) uint64 {
	if r := c.heard[home].Load(); r != nil && r.moment < moment {
		return r.clock
	}
	return 0
}

// Hear takes a reading from a home's reply.
func (c *Clocks) Hear(home int, clock uint64) {
	if r := c.heard[home].Load(); r == nil || r.clock < clock {
		c.heard[home].Store(&reading{clock, c.Now()})
	}
}
