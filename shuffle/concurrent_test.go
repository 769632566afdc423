package shuffle

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/layout"
)

// Each rank has a column of the file, so it knows what it must read whatever the others are doing. It uses
// every node, so that it meets its own claims.
func TestRanksThatWriteAtOnceReadTheirOwnBytes(t *testing.T) {
	forSeeds(t, 4, func(t *testing.T, seed uint64) {
		const ranks = 4
		r := rand.New(rand.NewPCG(seed, 0))
		s := randomSetup(r)
		if s.nodes, s.extent = 2+r.IntN(2), min(s.extent, 16<<10); seed%2 == 0 {
			s.network = wiretest.NewFlaky(seed, 256<<10)
		}
		j, run := start(t, s), 1+r.Int64N(500)
		rows := min(12*s.extent/ranks/run, 400)
		want := make([]byte, ranks*rows*run)
		first := j.open(0, "f", os.O_RDWR|os.O_CREATE)
		j.check(first.Truncate(int64(len(want))))
		j.together(ranks, func(rank int) (err error) {
			r, at := rand.New(rand.NewPCG(seed, uint64(rank+1))), func(row int64) int64 { return (row*ranks + int64(rank)) * run }
			column, mine := must(layout.Repeat(must(layout.Run(at(0), run)), rows, ranks*run)), make([]byte, rows*run)
			var handles []*Handle
			for _, n := range j.nodes {
				h := must(n.Open("f", os.O_RDWR, 0, OpenOptions{}))
				defer func() { err = errors.Join(err, h.Release()) }()
				handles = append(handles, h)
			}
			for step := 0; step < 60 && err == nil; step++ {
				h, lo := handles[r.IntN(len(handles))], r.Int64N(rows)
				part := mine[lo*run : (lo+1+r.Int64N(min(rows-lo, 40)))*run]
				switch op := r.IntN(20); {
				case op < 6:
					copy(part, noise(r.Uint64(), len(part)))
					for i := int64(0); i*run < int64(len(part)) && err == nil; i++ {
						err = h.Write(layout.Identity, at(lo+i), part[i*run:][:run])
					}
				case op < 9:
					copy(part, noise(r.Uint64(), len(part)))
					err = h.Write(column, lo*run, part)
				case op < 11:
					copy(part, noise(r.Uint64(), len(part)))
					err = writeThroughPipe(h, column, lo*run, part)
				case op < 16:
					got := make([]byte, len(mine))
					if _, err = h.Read(column, 0, got); err == nil {
						err = wrong(fmt.Sprintf("rank %d, step %d", rank, step), got, mine)
					}
				case op < 17:
					clear(part[:run])
					err = h.Allocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, at(lo), run)
				case op < 18:
					err = h.Close()
				case op < 19:
					err = h.Drain()
				default:
					got := make([]byte, run)
					for i := int64(0); i*run < int64(len(part)) && err == nil; i++ {
						if _, err = h.Read(layout.Identity, at(lo+i), got); err == nil {
							err = wrong(fmt.Sprintf("rank %d, row %d", rank, lo+i), got, part[i*run:][:run])
						}
					}
				}
			}
			for row := range rows {
				copy(want[at(row):], mine[row*run:][:run])
			}
			return err
		})
		j.release(first)
		j.check(j.finish())
		j.expectStored("f", want)
	})
}
