package infer

import "math"

// A face is where block b may follow block a in some dimension. It is sampled along lines of words that
// run through both blocks in that dimension.
type face struct {
	*field
	a, b   int
	stride int64 // from one word of a line to the next
	na, nb int64 // words of a line in each block
	lines  int64
	line   func(i int64) (a, b int64) // where a line starts in each block
}

// rowFace takes each block for that many equal rows, and each row for layers of stride bytes.
func rowFace(f *field, a, b int, rows, stride int64) face {
	rowA, rowB, words := f.blocks[a].size/rows, f.blocks[b].size/rows, stride/f.size
	return face{f, a, b, stride, rowA / stride, rowB / stride, rows * words, func(i int64) (int64, int64) {
		row, at := i/words, i%words*f.size
		return row*rowA + at, row*rowB + at
	}}
}

// face leaves out the lines in other dimensions' halos, since many codes never fill the corners.
func (s shape) face(f *field, d, a, b int) face {
	words := s.element / f.size
	lines := words
	for other, dim := range s.dims {
		if other != d {
			lines *= dim.owned(a)
		}
	}
	return face{f, a, b, s.stride(d, a), s.dims[d].local(a), s.dims[d].local(b), lines, func(i int64) (inA, inB int64) {
		inA, inB, i = i%words*f.size, i%words*f.size, i/words
		strideA, strideB := s.element, s.element
		for other, dim := range s.dims {
			if other != d {
				at := dim.low + i%dim.owned(a)
				inA, inB, i = inA+at*strideA, inB+at*strideB, i/dim.owned(a)
			}
			strideA, strideB = strideA*dim.local(a), strideB*dim.local(b)
		}
		return inA, inB
	}}
}

// inside is the face between the sites that the blocks own.
func (f face) inside(d dim) face {
	line := f.line
	f.na, f.nb = f.na-d.halo(), f.nb-d.halo()
	f.line = func(i int64) (int64, int64) {
		a, b := line(i)
		return a + d.low*f.stride, b + d.low*f.stride
	}
	return f
}

// A match counts the words that are equal in two places.
type match struct {
	samples, equal int
	// varied counts the equal words that differ from the equal word before. Only they are evidence,
	// since a constant is equal to itself under any rule.
	varied         int
	last, greatest uint64
}

func (m *match) add(a, b uint64) {
	if m.samples++; a == b {
		if m.equal > 0 && a != m.last {
			m.varied++
		}
		m.equal, m.last, m.greatest = m.equal+1, a, max(m.greatest, a)
	}
}

func (m match) all() bool { return m.equal == m.samples }

// score runs from 0 to nearly 1, and is low for a few samples.
func (m match) score() float64 {
	return float64(m.equal) / float64(m.samples+1) * min(1, float64(m.varied)/(float64(m.samples)/4+3))
}

// telling reports whether chance cannot explain the match.
func (m match) telling(n number) bool {
	return m.varied >= 12 || m.varied > 0 && m.greatest >= 1<<10 || n.size == 1 && m.varied >= 7
}

// overlap compares a's last layers with b's first. They are equal if both blocks have ghost sites there.
func (f face) overlap(layers, lines int64, m *match) {
	for i := range sample(f.lines, lines) {
		a, b := f.line(i)
		from, to := int64(0), layers
		if lines < thorough && f.lines >= lines {
			from = scramble(i) % layers
			to = from + 1
		}
		for layer := from; layer < to; layer++ {
			m.add(f.word(f.a, a+(f.na-layers+layer)*f.stride), f.word(f.b, b+layer*f.stride))
		}
	}
}

// mirror compares the second layer on each side of the face.
func (f face) mirror() (m match) {
	for i := range sample(f.lines, thorough) {
		if a, b := f.line(i); min(f.na, f.nb) >= 4 {
			m.add(f.word(f.a, a+(f.na-2)*f.stride), f.word(f.b, b+f.stride))
		}
	}
	return m
}

// unfilled reports whether the outermost layers hold one value throughout.
func (f face) unfilled(d dim) bool {
	var m match
	for i := range sample(f.lines, thorough) {
		a, b := f.line(i)
		w := f.word(f.b, b)
		if d.high > 0 {
			w = f.word(f.a, a+(f.na-1)*f.stride)
		}
		m.add(w, w)
	}
	return m.varied == 0
}

// A bend tells how far values depart from straight lines, across a face and just inside it. Both are
// mean logarithms of second differences over the values' size, so that no field's units count.
type bend struct {
	across, inside float64
	samples        int // lines that are not constant
	breaks         int // those that bend much more across than inside
}

func (f face) bend(lines int64) (b bend) {
	if f.kind == 0 || min(f.na, f.nb) < 3 {
		return b
	}
	for i := range sample(f.lines, lines) {
		inA, inB := f.line(i)
		var v [6]float64
		var scale float64
		for j := range int64(3) {
			v[j], v[3+j] = f.at(f.a, inA+(f.na-3+j)*f.stride), f.at(f.b, inB+j*f.stride)
			scale += math.Abs(v[j]) + math.Abs(v[3+j])
		}
		if v == [6]float64{v[0], v[0], v[0], v[0], v[0], v[0]} || !(scale < math.MaxFloat64/8) {
			continue
		}
		second := func(j int) float64 { return math.Abs(v[j-1] - 2*v[j] + v[j+1]) }
		across, inside := second(2)+second(3)+f.rounding(scale), second(1)+second(4)+f.rounding(scale)
		if across == 0 || inside == 0 { // too small to round
			continue
		}
		if across > 3*inside {
			b.breaks++
		}
		b.across, b.inside, b.samples = b.across+math.Log(across/scale), b.inside+math.Log(inside/scale), b.samples+1
	}
	if b.samples > 0 {
		b.across, b.inside = b.across/float64(b.samples), b.inside/float64(b.samples)
	}
	return b
}

// noise is about the standard error of a difference between two such means.
func (b bend) noise() float64 { return 1 / math.Sqrt(float64(b.samples)) }

// worst is how much the face may bend, given how few samples there were.
func (b bend) worst() float64 { return b.across + 1.5*b.noise() }

func (b bend) continuous() bool { return b.samples > 0 && b.across-b.inside < 0.5+1.5*b.noise() }

func (b bend) broken() bool { return b.samples > 0 && b.across-b.inside > 1.2+3*b.noise() }

// beats reports whether the values run on into this neighbour much better than into another block.
func (b bend) beats(other bend) bool {
	return b.continuous() && other.samples > 0 && other.across-max(b.across, b.inside) > 0.4+2.5*b.noise()
}

// nearOverlap looks for layers at the end of a that are much nearer to b's first layers than to their
// own neighbours, as ghost sites are even when they are a step out of date. It returns their number, or 0.
func (f face) nearOverlap() int64 {
	var matches [maxOverlap + 2]match
	for layers := int64(1); layers < min(f.na, f.nb, maxOverlap+2); layers++ {
		f.overlap(layers, thorough, &matches[layers])
	}
	for layers := 1; layers <= maxOverlap; layers++ {
		// Values that hardly change match at every depth, and symmetric ones at the first.
		m, deeper := matches[layers], matches[layers+1]
		if m.telling(f.number) && m.equal*10 >= m.samples*6 && deeper.equal*2 <= deeper.samples && (layers > 1 || f.mirror().score() < m.score()/2) {
			return int64(layers)
		}
	}
	for layers := int64(2); layers <= maxOverlap && layers < min(f.na, f.nb) && f.kind != 0; layers++ {
		near, samples := 0, 0
		for i := range sample(f.lines, thorough) {
			a, b := f.line(i)
			a += (f.na - layers) * f.stride
			a0, a1, b0, b1 := f.at(f.a, a), f.at(f.a, a+f.stride), f.at(f.b, b), f.at(f.b, b+f.stride)
			if step := math.Abs(a1-a0) + math.Abs(b1-b0); step > 0 {
				samples++
				if math.Abs(a0-b0)+math.Abs(a1-b1) < step/3 {
					near++
				}
			}
		}
		if samples >= 8 && near*10 >= samples*6 {
			return layers
		}
	}
	return 0
}

// uniform reports whether most words of rank 0 that are not zero equal the word a stride further on.
func (f *field) uniform(stride int64) bool {
	var m match
	for i := range sample((f.blocks[0].size-stride)/f.size, thorough) {
		if w := f.word(0, i*f.size); w != 0 {
			m.add(w, f.word(0, i*f.size+stride))
		}
	}
	return m.equal*10 > m.samples*7
}

// roughness is like a bend, for words of rank 0 that lie stride apart. With 0 it takes unrelated words.
func (f *field) roughness(stride int64) float64 {
	if f.roughs == nil {
		f.roughs = map[int64]float64{}
	}
	if _, known := f.roughs[stride]; !known {
		f.roughs[stride] = f.measureRoughness(stride)
	}
	return f.roughs[stride]
}

func (f *field) measureRoughness(stride int64) float64 {
	words := (f.blocks[0].size - 2*stride) / f.size
	total, samples := 0.0, 0
	for i := range sample(words, thorough) {
		second, third := i*f.size+stride, i*f.size+2*stride
		if stride == 0 {
			second, third = scramble(2*i)%words*f.size, scramble(2*i+1)%words*f.size
		}
		u, v, w := f.at(0, i*f.size), f.at(0, second), f.at(0, third)
		if scale := math.Abs(u) + math.Abs(v) + math.Abs(w); scale > 1e-290 && scale < math.MaxFloat64/8 {
			total, samples = total+math.Log((math.Abs(u-2*v+w)+f.rounding(scale))/scale), samples+1
		}
	}
	if samples < 8 || f.kind == 0 {
		return 0
	}
	return total / float64(samples)
}
