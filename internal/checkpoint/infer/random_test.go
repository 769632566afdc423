package infer

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
)

// randomArrays counts the rules that were certain, and fails for any of them that gives the wrong file.
// LEXFS_TEST_SEED picks other arrays, and LEXFS_TEST_ARRAYS how many.
func randomArrays(t *testing.T, usual int, hard bool) (certain, all int) {
	seed, _ := strconv.Atoi(os.Getenv("LEXFS_TEST_SEED"))
	all, _ = strconv.Atoi(os.Getenv("LEXFS_TEST_ARRAYS"))
	all = cmp.Or(all, usual)
	for i := range all {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			r := rand.New(rand.NewPCG(uint64(seed), uint64(i)))
			m, about := draw(r, hard)
			dir, hints := t.TempDir(), Hints{}
			for rank := range m.ranks() {
				save(t, dir, fmt.Sprint("u.", rank), m.block(rank))
			}
			if r.IntN(4) == 0 {
				for _, n := range m.global {
					hints.Global = append(hints.Global, int64(n))
				}
				hints, about = hints.in(r.IntN(2) == 0), about+" hinted"
			}
			report, err := Infer(dir, hints)
			if hard && exit.Code(err) == exit.Data { // constant integers can pass for record markers
				return
			}
			must(t, err)
			if len(report.Problems) > 0 {
				parse(t, report.Text)
				t.Logf("left open: %s: %s", about, report.Problems[0])
			} else if certain++; !bytes.Equal(join(t, dir, report.Text), m.whole()) {
				t.Errorf("wrong, and certain, for %s:\n%s", about, report.Text)
			}
		})
	}
	t.Logf("%d of %d were certain", certain, all)
	return certain, all
}

func TestRandomArraysAreRightNineTimesInTen(t *testing.T) {
	if certain, all := randomArrays(t, 40, false); certain*10 < all*9 {
		t.Errorf("only %d of %d were certain", certain, all)
	}
}

func TestMisleadingValuesGiveNoWrongCertainty(t *testing.T) { randomArrays(t, 20, true) }
