package spill

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/shuffle/internal/buffer"
)

const size = 512 << 10

func create(t *testing.T, maxSegments int) (f *File, b *buffer.Buffer, warnings *int) {
	dir, warnings := t.TempDir()+"/new", new(int)
	f, err := Create(dir, maxSegments, func(error) { *warnings++ })
	if err != nil {
		t.Fatal(err)
	}
	if names, err := os.ReadDir(dir); len(names) > 0 || err != nil {
		t.Errorf("the directory has %v: %v", names, err)
	}
	if b, err = buffer.New(size); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(f.Close)
	t.Cleanup(b.Free)
	return f, b, warnings
}

func TestNewerBytesLieOverOlderOnes(t *testing.T) {
	f, b, _ := create(t, 100)
	for seed := range uint64(30) {
		r, want := rand.New(rand.NewPCG(seed, 0)), make([]byte, size)
		var segments []Segment
		for layer := range byte(5) {
			b.Clean()
			for range 1 + r.IntN(40) {
				lo := r.IntN(size)
				hi := min(lo+1+r.IntN(size>>r.IntN(18)), size)
				copy(b.Data[lo:hi], bytes.Repeat([]byte{layer + 1}, hi-lo))
				copy(want[lo:hi], b.Data[lo:hi])
				b.Mark(lo, hi)
			}
			if layer < 4 {
				s, _ := f.Put(b)
				segments = append(segments, s)
			}
		}
		for _, s := range slices.Backward(segments) {
			if err := f.Restore(s, b); err != nil {
				t.Fatal(err)
			}
			f.Free(s)
		}
		got := make([]byte, size)
		for lo, hi := range b.Runs(0, size) {
			copy(got[lo:hi], b.Data[lo:hi])
		}
		if info, _ := f.file.Stat(); !bytes.Equal(got, want) || info.Size() != 0 {
			t.Fatalf("seed %d: other bytes came back, or %d are left in the file", seed, info.Size())
		}
	}
}

func TestDamageIsNeverReadAsData(t *testing.T) {
	f, b, _ := create(t, 100)
	for at := range int64(headerSize + 3) {
		b.Clean()
		b.Mark(10, 13)
		s, _ := f.Put(b)
		b.Clean()
		if _, err := f.file.WriteAt([]byte{0x55}, s.off+at); err != nil || f.Restore(s, b) == nil {
			t.Errorf("a change to byte %d went unnoticed: %v", at, err)
		}
	}
}

func TestAFileThatIsFullOrFailsTakesNothing(t *testing.T) {
	f, b, warnings := create(t, 1)
	b.Mark(0, 100)
	s, first := f.Put(b)
	_, second := f.Put(b)
	f.Free(s)
	f.Close()
	_, third := f.Put(b)
	_, fourth := f.Put(b)
	if !first || second || third || fourth || *warnings != 1 {
		t.Errorf("it took %v, %v, %v, %v, with %d warnings", first, second, third, fourth, *warnings)
	}
}
