package fusefs

import (
	"math"
	"testing"
)

// fewestAllocations returns the least that one call allocates. A mean would not do, since under the race
// detector a pool drops a quarter of what it is given.
func fewestAllocations(call func()) float64 {
	fewest := math.Inf(1)
	for try := 0; try < 200 && fewest > 0; try++ {
		fewest = min(fewest, testing.AllocsPerRun(1, call))
	}
	return fewest
}

func TestTransfersDoNotAllocate(t *testing.T) {
	for _, size := range []int{4608, 1 << 20} {
		write, read := transfer(t, size)
		if writes, reads := fewestAllocations(write), fewestAllocations(read); writes+reads > 0 {
			t.Errorf("%d bytes: a write allocates %v times and a read %v", size, writes, reads)
		}
	}
}
