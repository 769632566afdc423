package locks

import "time"

// held is a lock as its home knows it.
type held struct {
	Lock
	node    int
	flushed time.Time // when a descriptor of its handle was last closed
}

func (a held) sameOwner(b held) bool {
	return a.node == b.node && a.Owner == b.Owner && a.Flock == b.Flock
}

func (a held) overlaps(b held) bool { return a.Start <= b.End && b.Start <= a.End }

// touches is overlaps, or nothing between them. Offsets are below 1<<63, so End+1 cannot wrap.
func (a held) touches(b held) bool { return a.Start <= b.End+1 && b.Start <= a.End+1 }

// blocks reports whether a must go before b can be taken.
func (a held) blocks(b held) bool {
	return a.Flock == b.Flock && !a.sameOwner(b) && a.overlaps(b) &&
		b.Mode != Unlock && (a.Mode == Exclusive || b.Mode == Exclusive)
}

// apply gives l's range l's mode, for its owner: the owner's other locks are cut, split or merged.
// It reuses the memory of locks.
func apply(locks []held, l held) []held {
	var cut []held
	kept, merged := locks[:0], l
	for _, old := range locks {
		switch {
		case !old.sameOwner(l) || !old.touches(l):
			kept = append(kept, old)
		case old.Mode == l.Mode && old.Handle == l.Handle:
			merged.Start, merged.End = min(merged.Start, old.Start), max(merged.End, old.End)
		default:
			if before := old; old.Start < l.Start {
				before.End = l.Start - 1
				cut = append(cut, before)
			}
			if after := old; old.End > l.End {
				after.Start = l.End + 1
				cut = append(cut, after)
			}
		}
	}
	if l.Mode != Unlock {
		kept = append(kept, merged)
	}
	return append(kept, cut...)
}
