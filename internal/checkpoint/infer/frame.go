package infer

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	markerSize = 4
	maxParts   = 256     // files with more records than this must have equal ones
	maxRecords = 1 << 16 // a file with more is taken for plain bytes
)

// A frame is what the files' own structure says: their records, or their headers.
type frame struct {
	fields     []*field // one for each record, or one for all
	records    int      // 0 if there are no markers
	bigMarkers bool
	subrecord  int64
	npy        bool
	c          bool // the headers say that the last dimension is fastest
}

func readFrame(files []*file) (frame, error) {
	if bytes.HasPrefix(files[0].head(8), []byte(npyMagic)) {
		return npyFrame(files)
	}
	for _, big := range []bool{false, true} {
		if len(records(files[0], big)) > 0 {
			return recordFrame(files, big)
		}
	}
	return plainFrame(files), nil
}

func plainFrame(files []*file) frame {
	f := &field{}
	for _, file := range files {
		f.blocks = append(f.blocks, file.whole())
	}
	return frame{fields: []*field{f}}
}

// inPieces steps over the two markers that follow each piece of that many bytes.
func inPieces(piece int64) func(int64) int64 {
	return func(off int64) int64 { return off + off/piece*2*markerSize }
}

// records returns a file's Fortran sequential records, or nil if its markers do not lead to its end.
func records(f *file, big bool) (all []span) {
	bytes, marker := f.whole(), word('i', markerSize, big)
	var record span
	var piece int64 // the length of its subrecords
	for at := int64(0); at < f.size; {
		lead := int64(marker.value(bytes.word(at, markerSize)))
		n := max(lead, -lead)
		end := at + n + 2*markerSize
		if n == 0 || end > f.size || len(all) == maxRecords {
			return nil
		}
		// A negative marker says that the record goes on, or at its end that it began earlier.
		trail := n
		if record.file != nil {
			trail = -n
		} else if record = (span{file: f, start: at + markerSize}); lead < 0 {
			piece, record.locate = n, inPieces(n)
		}
		if int64(marker.value(bytes.word(end-markerSize, markerSize))) != trail || lead < 0 && (n != piece || end == f.size) {
			return nil
		}
		if record.size, at = record.size+n, end; lead > 0 {
			all, record = append(all, record), span{}
		}
	}
	return all
}

func recordFrame(files []*file, big bool) (frame, error) {
	fr := frame{bigMarkers: big}
	for rank, file := range files {
		spans := records(file, big)
		if rank == 0 {
			fr.records = len(spans)
		} else if len(spans) != fr.records {
			return fr, fmt.Errorf("rank 0 has %d Fortran records and rank %d has %d, but a rule needs the same number in each", fr.records, rank, len(spans))
		}
		for _, s := range spans {
			if s.locate != nil {
				whole := file.whole()
				fr.subrecord = -int64(word('i', markerSize, big).value(whole.word(s.start-markerSize, markerSize)))
			}
		}
		if first := spans[0]; len(spans) > maxParts {
			if slices.ContainsFunc(spans, func(s span) bool { return s.size != first.size || s.locate != nil }) {
				return fr, fmt.Errorf("they have more than %d Fortran records, of different sizes", maxParts)
			}
			spans = []span{{file: file, start: first.start, size: first.size * int64(len(spans)), locate: inPieces(first.size)}}
		}
		for i, s := range spans {
			if rank == 0 {
				fr.fields = append(fr.fields, &field{})
			}
			fr.fields[i].blocks = append(fr.fields[i].blocks, s)
		}
	}
	return fr, nil
}

const npyMagic = "\x93NUMPY"

var (
	npyDescr = regexp.MustCompile(`['"]descr['"]\s*:\s*['"]([^'"]*)['"]`)
	npyOrder = regexp.MustCompile(`['"]fortran_order['"]\s*:\s*(True|False)`)
	npyShape = regexp.MustCompile(`['"]shape['"]\s*:\s*\(([\d\s,L]*)\)`)
)

func npyFrame(files []*file) (frame, error) {
	f := &field{}
	fr := frame{fields: []*field{f}, npy: true, c: true}
	for rank, file := range files {
		body, n, lengths, fortran, err := readNpy(file)
		if err == nil && rank > 0 && (n != f.number || len(lengths) != len(f.locals[0])) {
			err = errors.New("its type or its number of dimensions is not rank 0's")
		}
		if err != nil {
			return fr, fmt.Errorf("the .npy header of rank %d: %w", rank, err)
		}
		// numpy calls a block C-ordered if it is both, as one with a single row is.
		f.blocks, f.number, f.locals, fr.c = append(f.blocks, body), n, append(f.locals, lengths), fr.c && !fortran
	}
	for _, lengths := range f.locals {
		if fr.c {
			slices.Reverse(lengths)
		}
	}
	return fr, nil
}

func readNpy(f *file) (body span, n number, lengths []int64, fortran bool, err error) {
	all, width := f.whole(), int64(4)
	if all.word(int64(len(npyMagic)), 1) == 1 {
		width = 2
	}
	start := 8 + width + int64(all.word(8, width))
	header := f.head(min(start, 64<<10))
	descr, order, shape := npyDescr.FindSubmatch(header), npyOrder.FindSubmatch(header), npyShape.FindSubmatch(header)
	if !bytes.HasPrefix(header, []byte(npyMagic)) || start > f.size || descr == nil || order == nil || shape == nil {
		return body, n, nil, false, errors.New("it is not that of an array of plain numbers")
	}
	if n, err = parseNumber(string(descr[1])); err != nil {
		return body, n, nil, false, err
	}
	size := n.unit
	for _, text := range strings.FieldsFunc(string(shape[1]), func(r rune) bool { return r < '0' || r > '9' }) {
		length, err := strconv.ParseInt(text, 10, 64)
		if err != nil || length < 1 || length > f.size/size {
			size = -1
			break
		}
		lengths, size = append(lengths, length), size*length
	}
	if size != f.size-start || len(lengths) == 0 {
		return body, n, nil, false, errors.New("its shape is empty, or does not fit the file's size")
	}
	return span{file: f, start: start, size: size}, n, lengths, string(order[1]) == "True", nil
}

// foreign names a format that no rule can describe, or returns "".
func foreign(f *file) string {
	head := f.head(512)
	for magic, name := range map[string]string{
		"\x89HDF": "HDF5", "CDF\x01": "netCDF", "CDF\x02": "netCDF", "CDF\x05": "netCDF", "\x1f\x8b\x08\x00": "compressed", "\x1f\x8b\x08\x08": "compressed",
		"PK\x03\x04": "zip", "\x7fELF": "program", "\x89PNG": "image",
	} {
		if bytes.HasPrefix(head, []byte(magic)) {
			return name
		}
	}
	if len(head) == 0 {
		return "empty"
	}
	if bytes.ContainsRune(head, '\n') && !slices.ContainsFunc(head, func(c byte) bool { return c < '\t' || c > '\r' && c < ' ' && c != 0x1b }) {
		return "text"
	}
	return ""
}
