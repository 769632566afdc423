package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A journal is text: a header in JSON, then a line for each entry, then zeros that reserve room.
//
//	begin ID INODE BIRTH "PATH" "CAUSE" CRC
//
// The strings are quoted as in Go, so that any bytes can be a path.

type header struct {
	Format  int     `json:"format"`
	Node    int     `json:"node"`
	Backing string  `json:"backing"`
	Dir     uint64  `json:"dir"` // the attempt's inode: if it differs, the tree is a copy and so are its files
	Writer  Process `json:"writer"`
	Closed  bool    `json:"closed"` // the writer has ended
}

// The verbs of entries.
const (
	verbBegin     = "begin"
	verbEnd       = "end"
	verbFail      = "fail"
	verbInterrupt = "interrupt"
	verbEmpty     = "empty"
	verbForgive   = "forgive"
)

type entry struct {
	verb    string
	id, ino uint64
	birth   int64 // of the file, in nanoseconds, or 0 where the filesystem does not tell
	path    string
	cause   string
}

func (e entry) appendTo(b []byte) []byte {
	start := len(b)
	b = fmt.Appendf(b, "%s %d %d %d %q %q", e.verb, e.id, e.ino, e.birth, e.path, e.cause)
	return fmt.Appendf(b, " %08x\n", crc32.ChecksumIEEE(b[start:]))
}

func parseEntry(line string) (e entry, ok bool) {
	at := strings.LastIndexByte(line, ' ')
	sum, err := strconv.ParseUint(line[at+1:], 16, 32)
	if at < 0 || err != nil || uint32(sum) != crc32.ChecksumIEEE([]byte(line[:at])) {
		return e, false
	}
	_, err = fmt.Sscanf(line[:at], "%s %d %d %d %q %q", &e.verb, &e.id, &e.ino, &e.birth, &e.path, &e.cause)
	return e, err == nil
}

// ledger is what a journal's entries add up to. Each map is by the id that the file's home gave it.
type ledger struct {
	inFlight, failed, interrupted map[uint64]entry
}

func newLedger() ledger {
	return ledger{map[uint64]entry{}, map[uint64]entry{}, map[uint64]entry{}}
}

// apply reports whether the entry changes anything.
func (l ledger) apply(e entry) bool {
	before := l.len()
	switch e.verb {
	case verbBegin:
		return put(l.inFlight, e)
	case verbFail:
		return put(l.failed, e)
	case verbInterrupt:
		if old := l.interrupted[e.id]; e.cause == "" {
			e.cause = old.cause // a later signal must not make it forgivable
		}
		return put(l.interrupted, e)
	case verbEnd:
		delete(l.inFlight, e.id)
	case verbEmpty:
		maps.DeleteFunc(l.interrupted, func(_ uint64, old entry) bool { return old.ino == e.ino })
	case verbForgive:
		maps.DeleteFunc(l.interrupted, func(_ uint64, old entry) bool { return old.cause == "" })
	}
	return l.len() != before
}

func put(entries map[uint64]entry, e entry) bool {
	changed := entries[e.id] != e
	entries[e.id] = e
	return changed
}

func (l ledger) len() int { return len(l.inFlight) + len(l.failed) + len(l.interrupted) }

func (l ledger) entries() []entry {
	all := slices.Collect(maps.Values(l.inFlight))
	all = slices.AppendSeq(all, maps.Values(l.failed))
	all = slices.AppendSeq(all, maps.Values(l.interrupted))
	slices.SortStableFunc(all, func(a, b entry) int { return strings.Compare(a.path, b.path) })
	return all
}

func encodeJournal(h header, l ledger) []byte {
	text, _ := json.Marshal(h) // numbers and strings cannot fail
	text = append(text, '\n')
	for _, e := range l.entries() {
		text = e.appendTo(text)
	}
	return text
}

// parseJournal passes over lines that a crash has torn. Nothing depends on such an entry: a file's bytes
// move only once its entry is durable.
func parseJournal(text []byte) (h header, l ledger, err error) {
	first, rest, _ := bytes.Cut(text, []byte("\n"))
	if json.Unmarshal(first, &h) != nil {
		return h, l, errors.New("its header is damaged")
	}
	if h.Format != format {
		return h, l, fmt.Errorf("it has format %d, and this lexfs reads format %d", h.Format, format)
	}
	l = newLedger()
	for line := range bytes.Lines(rest) {
		line = line[bytes.LastIndexByte(line, 0)+1:]
		if e, ok := parseEntry(strings.TrimSuffix(string(line), "\n")); ok {
			l.apply(e)
		}
	}
	return h, l, nil
}
