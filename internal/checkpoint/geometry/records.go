package geometry

import (
	"encoding/binary"
	"fmt"
)

const (
	markerSize = 4
	// gfortranSubrecord is the length at which gfortran splits a record.
	gfortranSubrecord = 2147483639
)

// A frame cuts a body into equal Fortran sequential records, and those into subrecords. A marker before
// and after each subrecord gives its length. The first is negative if another subrecord of the record
// follows, and the second if another came before.
type frame struct {
	body       int64
	records    int64 // 0: the body is bare
	record     int64 // bytes of the body in each record
	subrecord  int64 // and in each subrecord but a record's last
	subrecords int64 // in each record
	big        bool
}

func (a *Array) frame(body int64) frame {
	f := frame{body: body, records: a.Records, subrecord: a.Subrecord, big: a.BigMarkers}
	if f.records > 0 {
		f.record = body / f.records
		f.subrecords = (f.record-1)/f.subrecord + 1
	}
	return f
}

func (f frame) size() int64 { return f.body + f.records*f.subrecords*2*markerSize }

// A span is the rest of one marker, or of one subrecord's data, from some offset of the frame.
type span struct {
	n      int64
	body   int64 // bytes of the body before the offset
	marker bool
	value  int32 // the marker's
}

func (f frame) at(off int64) span {
	if f.records == 0 {
		return span{n: f.body - off, body: off}
	}
	framed := f.record + f.subrecords*2*markerSize
	record, off := off/framed, off%framed
	sub, off := off/(f.subrecord+2*markerSize), off%(f.subrecord+2*markerSize)
	length := min(f.subrecord, f.record-sub*f.subrecord)
	body := record*f.record + sub*f.subrecord
	switch {
	case off < markerSize:
		return span{n: markerSize - off, body: body, marker: true, value: signed(length, sub < f.subrecords-1)}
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
func (f frame) markerByte(s span, i int) byte {
	var marker [markerSize]byte
	if f.big {
		binary.BigEndian.PutUint32(marker[:], uint32(s.value))
	} else {
		binary.LittleEndian.PutUint32(marker[:], uint32(s.value))
	}
	return marker[markerSize-int(s.n)+i]
}

// BadMarker explains a wrong byte at an offset that Sink.Marker reported.
func (b *Block) BadMarker(off int64) error {
	s := b.frame.at(off - b.array.Prefix)
	return fmt.Errorf("the record marker at byte %d is not %d: check records, prefix, halo and element against what the code writes, and marker_order if it converts to big-endian",
		off+s.n-markerSize, s.value)
}
