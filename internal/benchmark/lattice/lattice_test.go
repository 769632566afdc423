package lattice

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

var frontier = Shape{[]int64{32, 32, 256, 1024}, []int64{4, 4, 8, 8}, 576}

func TestRunsAndPiecesEachCoverTheFileOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := Shape{Element: rapid.Int64Range(1, 9).Draw(t, "element")}
		for range rapid.IntRange(1, 4).Draw(t, "dimensions") {
			n := rapid.Int64Range(1, 5).Draw(t, "sites")
			s.Global, s.Grid = append(s.Global, n), append(s.Grid, rapid.Int64Range(1, n).Draw(t, "parts"))
		}
		want := make([]byte, s.Bytes())
		Fill(want, 0)
		scattered, whole := make([]byte, len(want)), make([]byte, len(want))
		total := int64(0)
		for rank := range s.Ranks() {
			for off, n := range s.Runs(rank) {
				Fill(scattered[off:off+n], off)
				total += n
			}
			for off, n := range s.Piece(rank) {
				Fill(whole[off:off+n], off)
				total += n
			}
		}
		if total != 2*s.Bytes() || !bytes.Equal(scattered, want) || !bytes.Equal(whole, want) {
			t.Fatalf("the ranks hold %d bytes of %d, or the wrong ones", total/2, s.Bytes())
		}
	})
}

func TestThePublishedCase(t *testing.T) {
	runs := 0
	for _, n := range frontier.Runs(777) {
		if runs++; n != 4608 {
			t.Fatalf("a run of %d bytes", n)
		}
	}
	if k := frontier.RowDimensions(); runs != 32768 || k != 2 {
		t.Errorf("%d runs and rows of %d dimensions, want 32768 and 2", runs, k)
	}
	for by := 1; by <= 128; by *= 2 {
		small, err := frontier.Shrink(by)
		if err != nil || small.Ranks() != 1024/by || small.Grid[0] == 1 || !slices.Equal(small.Block(0), frontier.Block(0)) {
			t.Errorf("shrunk by %d: %v, %v", by, small, err)
		}
	}
	if _, err := frontier.Shrink(3); err == nil {
		t.Error("1024 ranks were divided by 3")
	}
}

func TestCheckFindsAnyWrongByte(t *testing.T) {
	file := make([]byte, 1<<20+21)
	Fill(file, 0)
	check := func(file []byte) error { return CheckFile(bytes.NewReader(file), 3, 1<<20+18) }
	if err := check(file); err != nil {
		t.Fatal(err)
	}
	if check(file[:len(file)-1]) == nil {
		t.Error("a short file passed")
	}
	for _, off := range []int{3, 8, 8195, 1 << 20, len(file) - 1} {
		file[off] ^= 1
		if err := check(file); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("offset %d ", off)) {
			t.Errorf("a wrong byte at %d: %v", off, err)
		}
		file[off] ^= 1
	}
}
