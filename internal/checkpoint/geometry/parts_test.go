package geometry_test

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/layout"
)

type memory []byte

func (m memory) store(v *layout.View, packed int64, p []byte) error {
	geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { copy(m[off:][:to-from], p[from:to]) })
	return nil
}

func (m memory) fetch(v *layout.View, packed int64, p []byte) error {
	geometry.Runs(v, packed, int64(len(p)), func(off, from, to int64) { copy(p[from:to], m[off:][:to-from]) })
	return nil
}

func TestADraftOfPartsAgreesWithTheModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := model.DrawParts(t)
		m.Naming = "b.{step}.{rank}"
		t.Log(m.Text())
		r, err := rules.Parse([]byte(m.Text()), os.LookupEnv)
		if err != nil {
			t.Fatal(err)
		}
		a, payloads, own := r.Arrays[0], m.Payloads(1), func(rank int) uint64 { return uint64(rank) }
		draft, summed, prefixes := make(memory, a.DraftSize()), make(memory, a.DraftSize()), map[string][]byte{}
		stale := m.Blocks(payloads, own, true)
		each := func(do func(path string, rank int64)) {
			first, _ := r.MatchFile("g/7.lat")
			for rank := range a.Ranks() {
				do(first.Block(rank, 0), rank)
			}
		}
		each(func(path string, rank int64) {
			b, _ := a.Draft(rank)
			data := stale[path]
			if prefixes[path] = make([]byte, a.Prefix); b.Size() != int64(len(data)) {
				t.Fatalf("%s has %d bytes, want %d", path, b.Size(), len(data))
			}
			sink := geometry.Sink{
				Sites:  draft.store,
				Sum:    func(off int64, p []byte) { copy(summed[off:], p) },
				Prefix: func(off int64, p []byte) { copy(prefixes[path][off:], p) },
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
		})
		file := draft[:a.FileSize():a.FileSize()]
		if err := a.CompareCopies(draft.fetch); err != nil || !bytes.Equal(file[m.Offset:], slices.Concat(payloads...)) || !bytes.Equal(summed, draft) {
			t.Fatalf("the file or what was summed differs from the model's, or: %v", err)
		}
		fresh := m.Blocks(payloads, own, false)
		each(func(path string, rank int64) {
			b, _ := a.Block(rank)
			for _, p := range pieces(t, len(fresh[path])) {
				got := make([]byte, p[1]-p[0])
				if _, err := b.Read(int64(p[0]), got, prefixes[path], file.fetch); err != nil || !bytes.Equal(got, fresh[path][p[0]:p[1]]) {
					t.Fatalf("%s, bytes %v: wrong, with error %v", path, p, err)
				}
			}
			if b.Ghosts(0, b.Size()) == bytes.Equal(fresh[path], stale[path]) {
				t.Fatalf("%s: wrong about having ghost sites", path)
			}
		})
		if len(draft) > len(file) {
			draft[rapid.IntRange(len(file), len(draft)-1).Draw(t, "a byte of a copy")]++
			if err := a.CompareCopies(draft.fetch); err == nil || !strings.Contains(err.Error(), "disagree") {
				t.Fatalf("a copy that differs gave %v", err)
			}
		}
	})
}
