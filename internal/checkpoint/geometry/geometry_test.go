package geometry_test

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/layout"
)

// blocksOf returns the product's geometry for a rule, and the model's block files by rank.
func blocksOf(t rapid.TB, m model.Rule, payload []byte, stale bool) (*rules.Array, [][]byte) {
	m.Naming, m.FirstRank = "b.{step}.{rank}", 0
	r, err := rules.Parse([]byte(m.Text()), os.LookupEnv)
	if err != nil {
		t.Fatal(err)
	}
	blocks := make([][]byte, r.Arrays[0].Ranks())
	for path, data := range m.Blocks(payload, func(rank int) []byte { return model.Noise(uint64(rank), m.Prefix) }, stale) {
		name, _ := r.Match(path)
		blocks[name.Rank] = data
	}
	return r.Arrays[0], blocks
}

// pieces cuts 0 to n anywhere, and shuffles the pieces.
func pieces(t *rapid.T, n int) (all [][2]int) {
	cuts := append(rapid.SliceOfN(rapid.IntRange(0, n), 0, 8).Draw(t, "cuts"), 0, n)
	slices.Sort(cuts)
	for i := range cuts[1:] {
		all = append(all, [2]int{cuts[i], cuts[i+1]})
	}
	return rapid.Permutation(all).Draw(t, "order")
}

func TestWritesInAnyPiecesMakeTheModelsFile(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := model.Draw(t)
		payload := m.Payload(1)
		a, blocks := blocksOf(t, m, payload, true)
		file, times := make([]byte, a.FileSize()), make([]byte, a.FileSize())
		var start int64
		for rank, data := range blocks {
			b, err := a.Block(int64(rank))
			if err != nil || b.Size() != int64(len(data)) || a.BlockSize(int64(rank)) != b.Size() {
				t.Fatalf("rank %d: %v, or its size is not %d", rank, err, len(data))
			}
			if end := start + b.Size(); a.Start(int64(rank)) != start || a.Locate(start) != int64(rank) || a.Locate(end-1) != int64(rank) {
				t.Fatalf("rank %d is not at %d of the shared file", rank, start)
			}
			start += b.Size()
			prefix, kept := make([]byte, m.Prefix), bytes.Clone(data)
			sink := geometry.Sink{
				Sites: func(v *layout.View, packed int64, p []byte) error {
					geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) {
						for i := range copy(file[off:], p[from:to]) {
							times[off+int64(i)]++
						}
					})
					return nil
				},
				Prefix: func(off int64, p []byte) { copy(prefix[off:], p) },
				Marker: func(off int64, right bool) {
					if !right {
						t.Fatal(b.BadMarker(off))
					}
				},
			}
			for _, p := range pieces(t, len(data)) {
				if err := b.Write(int64(p[0]), data[p[0]:p[1]], sink); err != nil {
					t.Fatal(err)
				}
			}
			if !bytes.Equal(prefix, data[:m.Prefix]) || !bytes.Equal(data, kept) {
				t.Fatalf("rank %d: the prefix is wrong, or the caller's bytes were altered", rank)
			}
			if b.Write(1, data, sink) == nil {
				t.Fatal("a write past the end was taken")
			}
		}
		if !bytes.Equal(file[m.Offset:], payload) {
			t.Fatal("the file differs from the model's")
		}
		if bytes.Count(times, []byte{1}) != len(payload) {
			t.Fatal("some byte of the file has two writers, or none")
		}
	})
}

func TestReadsInAnyPiecesMakeTheModelsBlocks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := model.Draw(t)
		payload := m.Payload(2)
		a, blocks := blocksOf(t, m, payload, false)
		_, staleBlocks := blocksOf(t, m, payload, true)
		file := append(make([]byte, m.Offset), payload...)
		fetch := func(v *layout.View, packed int64, p []byte) error {
			geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { copy(p[from:to], file[off:]) })
			return nil
		}
		for rank, want := range blocks {
			b, err := a.Block(int64(rank))
			if err != nil {
				t.Fatal(err)
			}
			for _, p := range pieces(t, len(want)+3) {
				got, lo, hi := make([]byte, p[1]-p[0]), min(p[0], len(want)), min(p[1], len(want))
				n, err := b.Read(int64(p[0]), got, want[:m.Prefix], fetch)
				if err != nil || !bytes.Equal(got[:n], want[lo:hi]) {
					t.Fatalf("rank %d, bytes %v: wrong, with error %v", rank, p, err)
				}
				if !bytes.Equal(want[lo:hi], staleBlocks[rank][lo:hi]) && !b.Ghosts(int64(lo), int64(hi-lo)) {
					t.Fatalf("rank %d, bytes %v: ghost sites went unnoticed", rank, p)
				}
			}
			if b.Ghosts(0, b.Size()) == bytes.Equal(want, staleBlocks[rank]) {
				t.Fatalf("rank %d: wrong about having ghost sites", rank)
			}
		}
	})
}

// The piece that is gathered and swapped at a time ends in the middle of a row.
func TestLargeWritesWithHaloAndSwapAllocateNothing(t *testing.T) {
	m := model.Plain(24, []int{50, 40, 6}, 1, 1, 1)
	m.Halo, m.Swap, m.Records, m.Subrecord = []int{1, 2, 0}, 8, 1, 1<<30
	payload := m.Payload(1)
	a, blocks := blocksOf(t, m, payload, true)
	b, err := a.Block(0)
	if err != nil {
		t.Fatal(err)
	}
	file, summer := make(memory, len(payload)), a.Outline().NewSummer()
	sink := geometry.Sink{Sites: file.store, Sum: summer.Add, Marker: func(int64, bool) {}}
	// The bytes are added to the sum an odd number of times, with the run that warms up.
	n := testing.AllocsPerRun(100, func() { err = b.Write(0, blocks[0], sink) })
	if n != 0 || err != nil || !bytes.Equal(file, payload) || summer.Sums().Total() != model.SciDAC(payload, m.Element) {
		t.Errorf("%v allocations, error %v, or the file or its sum is wrong", n, err)
	}
	sink.Sites = nil
	if err := b.Write(0, blocks[0], sink); err != nil || summer.Sums().Total() != (description.Checksum{}) {
		t.Errorf("a sink that only sums did not take the same bytes out again: %v", err)
	}
}

// The markers are those that gfortran writes round a record of 5 GiB.
func TestRecordsOverTwoGiBHaveSubrecords(t *testing.T) {
	const record, sub = 5 << 30, 2147483639
	a, err := geometry.New(geometry.Spec{Parts: []geometry.PartSpec{{Global: []int64{record / 8}, Element: 8, Records: 1}}, Grid: []int64{1}, Order: geometry.C, RankOrder: geometry.C})
	if err != nil {
		t.Fatal(err)
	}
	b, err := a.Block(0)
	if err != nil || b.Size() != record+24 {
		t.Fatalf("the block has %d bytes, with error %v", b.Size(), err)
	}
	for off, want := range map[int64]int32{
		0: -sub, sub + 4: sub, sub + 8: -sub, 2*sub + 12: -sub, 2*sub + 16: record - 2*sub, record + 20: -(record - 2*sub),
	} {
		marker := make([]byte, 4)
		if _, err := b.Read(off, marker, nil, nil); err != nil || int32(binary.LittleEndian.Uint32(marker)) != want {
			t.Errorf("the marker at %d is %x, not %d; error %v", off, marker, want, err)
		}
	}
}

func TestAPlainWriteIsPassedOnUncopied(t *testing.T) {
	a, err := geometry.New(geometry.Spec{Parts: []geometry.PartSpec{{Global: []int64{32, 32, 256, 1024}, Element: 576}}, Grid: []int64{4, 4, 8, 8}, Order: geometry.Fortran, RankOrder: geometry.Fortran})
	if err != nil {
		t.Fatal(err)
	}
	b, err := a.Block(1023)
	if err != nil {
		t.Fatal(err)
	}
	data := make([]byte, 1<<20)
	var last int64
	sink := geometry.Sink{Sites: func(v *layout.View, packed int64, p []byte) error {
		if &p[0] != &data[0] {
			t.Error("the bytes were copied")
		}
		geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { last = off + to - from })
		return nil
	}}
	if n := testing.AllocsPerRun(10, func() { err = b.Write(b.Size()-1<<20, data, sink) }); n != 0 || err != nil || last != a.FileSize() {
		t.Errorf("%v allocations, error %v, and the last block ends at %d of %d", n, err, last, a.FileSize())
	}
}
