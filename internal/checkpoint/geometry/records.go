package geometry

import (
	"encoding/binary"
	"sort"
)

const (
	markerSize = 4
	// gfortranSubrecord is the length at which gfortran splits a record.
	gfortranSubrecord = 2147483639
)

// A section is a stretch of the body that is bare, or cut into equal Fortran sequential records, and those
// into subrecords. A marker before and after each subrecord gives its length. The first is negative if
// another subrecord of the record follows, and the second if another came before.
type section struct {
	off         int64 // in the block file
	start, size int64 // in the body
	records     int64 // 0 if it is bare
	record      int64 // bytes of the body in each record
	subrecord   int64 // and in each subrecord but a record's last
	subrecords  int64 // in each record
	big         bool
}

func (a *Array) sections(coords []int64) (all []section) {
	for i, p := range a.parts {
		if i == 0 || p.Records > 0 {
			next := section{records: p.Records, subrecord: a.Subrecord, big: a.BigMarkers}
			if i > 0 {
				last := &all[len(all)-1]
				next.off, next.start = last.end(), last.start+last.size
			}
			all = append(all, next)
		}
		s := &all[len(all)-1]
		if s.size += p.size(coords); s.records > 0 {
			s.record = s.size / s.records
			s.subrecords = (s.record-1)/s.subrecord + 1
		}
	}
	return all
}

func (s *section) end() int64 { return s.off + s.size + s.records*s.subrecords*2*markerSize }

// crowded reports whether markers come so often that a transfer is better copied than cut at each.
func (s *section) crowded() bool {
	return s.records*s.subrecords > 1 && min(s.record, s.subrecord) < cacheSize
}

func (b *Block) sectionAt(off int64) *section {
	return &b.sections[sort.Search(len(b.sections), func(i int) bool { return b.sections[i].off > off })-1]
}

// bodyBelow is the number of the body's bytes before an offset of the block file.
func (b *Block) bodyBelow(off int64) int64 {
	off = min(max(off, 0), b.Size())
	return b.sectionAt(off).at(off).body
}

// offsetOf is where the block file has a byte of the body.
func (b *Block) offsetOf(body int64) int64 {
	s := &b.sections[sort.Search(len(b.sections), func(i int) bool { return b.sections[i].start > body })-1]
	off := body - s.start
	if s.records > 0 {
		before := off/s.record*s.subrecords + off%s.record/s.subrecord
		off += before*2*markerSize + markerSize
	}
	return s.off + off
}

// A span is the rest of one marker, or of one subrecord's data, from some offset of the block file.
type span struct {
	n      int64
	body   int64 // bytes of the body before the offset
	marker bool
	value  int32 // the marker's
}

func (s *section) at(off int64) span {
	if off -= s.off; s.records == 0 {
		return span{n: s.size - off, body: s.start + off}
	}
	framed := s.record + s.subrecords*2*markerSize
	record, off := off/framed, off%framed
	sub, off := off/(s.subrecord+2*markerSize), off%(s.subrecord+2*markerSize)
	length := min(s.subrecord, s.record-sub*s.subrecord)
	body := s.start + record*s.record + sub*s.subrecord
	switch {
	case off < markerSize:
		return span{n: markerSize - off, body: body, marker: true, value: signed(length, sub < s.subrecords-1)}
	case off < markerSize+length:
		return span{n: markerSize + length - off, body: body + off - markerSize}
	default:
		return span{n: 2*markerSize + length - off, body: body + length, marker: true, value: signed(length, sub > 0)}
	}
}

func signed(length int64, negative bool) int32 {
	if negative {
		return int32(-length)
	}
	return int32(length)
}

// markerByte returns the i-th byte of a marker's span.
func (s *section) markerByte(at span, i int) byte {
	var marker [markerSize]byte
	if s.big {
		binary.BigEndian.PutUint32(marker[:], uint32(at.value))
	} else {
		binary.LittleEndian.PutUint32(marker[:], uint32(at.value))
	}
	return marker[markerSize-int(at.n)+i]
}

// next returns the section at an offset of the block file, and how many of n bytes to move in one go: all
// that lie in it if it is crowded, and otherwise one span.
func (b *Block) next(off, n int64) (*section, int64) {
	s := b.sectionAt(off)
	if s.crowded() {
		return s, min(n, s.end()-off)
	}
	return s, min(n, s.at(off).n)
}
