//go:build !race

package fusefs

import "testing"

// The race detector empties pools at random, so this cannot run under it.
func TestTransfersDoNotAllocate(t *testing.T) {
	for _, size := range []int{4608, 1 << 20} {
		write, read := transfer(t, size)
		if writes, reads := testing.AllocsPerRun(100, write), testing.AllocsPerRun(100, read); writes+reads > 0 {
			t.Errorf("%d bytes: a write allocates %v times and a read %v", size, writes, reads)
		}
	}
}
