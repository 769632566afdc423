// Package history remembers what became of a rule's generations, so that its home can tell whether a deleted
// checkpoint may be the last good one. Nothing here is safe for concurrent use.
package history

import "regexp"

// A Publication is a generation that has taken its final name.
type Publication struct {
	Serial      uint64
	HeaderFirst bool
}

// History is of one rule.
type History struct {
	files  map[string]Publication // those that this job has published, while they exist
	newest map[string]string      // the latest of them in each series
	lost   uint64                 // the serial of the latest generation that failed
}

// New returns an empty history.
func New() *History { return &History{files: map[string]Publication{}, newest: map[string]string{}} }

var numbers = regexp.MustCompile(`[0-9]+`)

// series is the same for names that differ only in their numbers, as the steps of one field do.
func series(file string) string { return numbers.ReplaceAllString(file, "0") }

// Add records a published file.
func (h *History) Add(file string, p Publication) {
	if h.files[h.newest[series(file)]].Serial < p.Serial {
		h.newest[series(file)] = file
	}
	h.files[file] = p
}

// Remove forgets one.
func (h *History) Remove(file string) {
	delete(h.files, file)
	if h.newest[series(file)] == file {
		delete(h.newest, series(file))
	}
}

// Of returns a file's publication. A file from before the job has none, and counts as the oldest.
func (h *History) Of(file string) (p Publication, known bool) {
	p, known = h.files[file]
	return p, known
}

// Superseded reports whether a later file of the same series has been published.
func (h *History) Superseded(file string) bool {
	newest, ok := h.newest[series(file)]
	return ok && newest != file
}

// Lose records a generation that failed.
func (h *History) Lose(serial uint64) { h.lost = max(h.lost, serial) }

// LostSince reports whether a generation after the given one has failed.
func (h *History) LostSince(serial uint64) bool { return h.lost > serial }
