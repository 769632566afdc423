package checkpoint

import (
	"errors"
	"iter"
	"path"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// A Listing is the block names of one directory at one moment. It holds ranges of ranks, and spells each name
// only when it is read.
type Listing struct {
	mount       *Mount
	dir         string
	checkpoints []listed
}

type listed struct {
	rules.Name
	home.ListReply
}

// List returns the block names in a directory, for the rules' grids.
func (m *Mount) List(dir string) (Listing, error) {
	finals, err := m.finals(dir)
	if err != nil {
		return Listing{}, err
	}
	l := Listing{m, dir, make([]listed, len(finals))}
	err = inParallel(len(finals), func(i int) (err error) {
		c := &l.checkpoints[i]
		c.Name = finals[i]
		c.ListReply, err = askHome(m, methodList, m.target(c.Name))
		if rank, ok := c.Array.RankOfDir(dir); ok {
			c.Ranks = c.Ranks.Within(rank, rank+1)
		}
		return err
	})
	return l, m.explain(dir, err)
}

// From yields the last element of each name, and its position, beginning at a position. Positions rise, with gaps.
func (l Listing) From(position int64) iter.Seq2[int64, string] {
	return func(yield func(int64, string) bool) {
		var first int64
		for _, c := range l.checkpoints {
			for rank, name := range l.names(c, position-first) {
				if !yield(first+rank, name) {
					return
				}
			}
			first += c.Array.Ranks()
		}
	}
}

func (l Listing) names(c listed, from int64) iter.Seq2[int64, string] {
	return func(yield func(int64, string) bool) {
		checked := false
		for _, ranks := range c.Ranks {
			for rank := max(ranks[0], from); rank < ranks[1]; rank++ {
				name := c.Block(rank, c.ListReply.Digits)
				if _, final := l.mount.finalOf(name); final || path.Dir(name) != l.dir {
					continue
				}
				// A file's placeholders may spell names that lead to another file, or to none. One name shows that.
				if !checked {
					if n, ok := l.mount.config.Rules.Match(name); !ok || n.File != c.File {
						return
					}
				}
				if checked = true; !yield(rank, path.Base(name)) {
					return
				}
			}
		}
	}
}

// finals returns the checkpoints that may have blocks in dir: those published, and those for which this job
// has a hidden file.
func (m *Mount) finals(dir string) (finals []rules.Name, failure error) {
	entries := func(dir string) (names []string) {
		all, err := m.config.Backing.List(dir)
		if !errors.Is(err, unix.ENOTDIR) {
			failure = errors.Join(failure, ifPresent(err))
		}
		for _, e := range all {
			names = append(names, e.Name)
		}
		return names
	}
	ours, seen := partial.Tag(m.config.Job), map[string]bool{}
	for _, place := range m.config.Rules.FileDirs(dir, entries) {
		for _, base := range entries(place) {
			if tag, final, ok := partial.Parse(base); ok && tag == ours {
				base = final
			}
			file := path.Join(place, base)
			if name, ok := m.config.Rules.MatchFile(file); ok && !seen[file] && !m.isDescription(file) {
				finals, seen[file] = append(finals, name), true
			}
		}
	}
	return finals, failure
}
