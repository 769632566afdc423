package page

import (
	"fmt"
	"html/template"
	"image/color"
	"math"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

// Kind colours an entry.
type Kind int

// The kinds of entry.
const (
	Control Kind = iota
	Direct
	Lexfs
)

// Chart is one measure. It is drawn as a bar for each entry or, given Nodes, as a line across them.
type Chart struct {
	Title, Unit string
	Better      string // "higher" or "lower"
	Nodes       []int
	Entries     []Entry
}

// Entry has one series, or one for each of the chart's Nodes.
type Entry struct {
	Name   string
	Kind   Kind
	Series []stats.Series
}

var (
	colours = map[Kind]color.RGBA{Control: {0x9a, 0xa4, 0xae, 0xff}, Direct: {0x6b, 0x9b, 0xd1, 0xff}, Lexfs: {0xf0, 0x94, 0x3c, 0xff}}
	ink     = color.RGBA{0x1c, 0x26, 0x30, 0xff}
	faint   = color.RGBA{0xe0, 0xe5, 0xea, 0xff}
	sans    = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}
	shapes  = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.BoxGlyph{}, draw.PyramidGlyph{}, draw.CrossGlyph{}, draw.RingGlyph{}, draw.PlusGlyph{}}
)

const (
	width     vg.Length = 390
	barPitch  vg.Length = 20
	legendGap vg.Length = 105
)

func svg(c Chart) (template.HTML, error) {
	p := plot.New()
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Label.TextStyle.Font, axis.Tick.Label.Font = sans, sans
		axis.Label.TextStyle.Color, axis.Tick.Label.Color = ink, ink
		axis.Color, axis.Tick.Color = colours[Control], colours[Control]
	}
	drawTo := c.bars
	if len(c.Nodes) > 0 {
		drawTo = c.lines
	}
	canvas, err := drawTo(p)
	if err != nil {
		return "", fmt.Errorf("plotting %q: %w", c.Title, err)
	}
	var file strings.Builder
	if _, err := canvas.WriteTo(&file); err != nil {
		return "", err
	}
	// Inside HTML an SVG needs no prologue or namespaces. vgsvg has escaped all text.
	_, body, _ := strings.Cut(file.String(), "<g")
	w, h := canvas.Size()
	return template.HTML(fmt.Sprintf(`<svg role="img" aria-label="%s" viewBox="0 0 %g %g"><g%s`,
		template.HTMLEscapeString(c.Title), w.Points(), h.Points(), body)), nil
}

func (c Chart) bars(p *plot.Plot) (*vgsvg.Canvas, error) {
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = faint, nil
	p.Add(grid)

	var dots plotter.XYs
	var figures plotter.XYLabels
	var names plot.ConstantTicks
	longest := 0.0
	for i, entry := range c.Entries {
		s, y := entry.Series[0], -float64(i)
		bar, err := plotter.NewBarChart(plotter.Values{s.Median}, barPitch*0.7)
		if err != nil {
			return nil, err
		}
		bar.Horizontal, bar.XMin, bar.Color, bar.LineStyle.Width = true, y, colours[entry.Kind], 0
		p.Add(bar)
		for _, sample := range s.Samples {
			dots = append(dots, plotter.XY{X: sample, Y: y})
		}
		figures.XYs = append(figures.XYs, plotter.XY{Y: y})
		figures.Labels = append(figures.Labels, stats.Round(s.Median))
		names = append(names, plot.Tick{Value: y, Label: entry.Name})
		longest = max(longest, s.Max)
	}
	// The medians stand in a column of their own, where none can be taken for a dot's.
	edge := longest * 1.2
	for i := range figures.XYs {
		figures.XYs[i].X = edge
	}
	scatter, err := plotter.NewScatter(dots)
	if err != nil {
		return nil, err
	}
	scatter.GlyphStyle = draw.GlyphStyle{Color: ink, Radius: 1.5, Shape: draw.CircleGlyph{}}
	labels, err := plotter.NewLabels(figures)
	if err != nil {
		return nil, err
	}
	for i := range labels.TextStyle {
		style := &labels.TextStyle[i]
		style.Font, style.Color, style.XAlign, style.YAlign = sans, ink, text.XRight, text.YCenter
	}
	p.Add(scatter, labels)

	p.X.Label.Text, p.X.Min, p.X.Max, p.X.Tick.Marker = c.Unit, 0, edge, plot.ConstantTicks(roundTicks(0, longest))
	p.Y.Tick.Marker, p.Y.Tick.Length, p.Y.Width = names, 0, 0
	p.Y.Min, p.Y.Max = 0.5-float64(len(c.Entries)), 0.5
	canvas := vgsvg.New(width, barPitch*vg.Length(len(c.Entries))+45)
	p.Draw(draw.Crop(draw.New(canvas), 0, -4, 3, 0))
	return canvas, nil
}

func (c Chart) lines(p *plot.Plot) (*vgsvg.Canvas, error) {
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = nil, faint
	p.Add(grid)

	legend := plot.NewLegend()
	legend.TextStyle.Font, legend.TextStyle.Color, legend.Top, legend.Left, legend.Padding = sans, ink, true, true, 4
	drawn := map[Kind]int{}
	for _, entry := range c.Entries {
		var medians plotter.XYs
		var spread plotter.YErrors
		for i, s := range entry.Series {
			if len(s.Samples) > 0 {
				medians = append(medians, plotter.XY{X: math.Log2(float64(c.Nodes[i])), Y: s.Median})
				spread = append(spread, struct{ Low, High float64 }{s.Median - s.Min, s.Max - s.Median})
			}
		}
		line, points, err := plotter.NewLinePoints(medians)
		if err != nil {
			return nil, err
		}
		whiskers, err := plotter.NewYErrorBars(struct {
			plotter.XYs
			plotter.YErrors
		}{medians, spread})
		if err != nil {
			return nil, err
		}
		colour := colours[entry.Kind]
		line.Color, line.Width, whiskers.Color, whiskers.Width = colour, 1.3, colour, 0.6
		points.GlyphStyle = draw.GlyphStyle{Color: colour, Radius: 3.2, Shape: shapes[drawn[entry.Kind]%len(shapes)]}
		drawn[entry.Kind]++
		p.Add(whiskers, line, points)
		legend.Add(entry.Name, line, points)
	}
	var counts plot.ConstantTicks
	for _, nodes := range c.Nodes {
		counts = append(counts, plot.Tick{Value: math.Log2(float64(nodes)), Label: strconv.Itoa(nodes)})
	}
	p.X.Label.Text, p.X.Tick.Marker = "nodes", counts
	p.Y.Label.Text, p.Y.Min, p.Y.Tick.Marker = c.Unit, 0, plot.TickerFunc(roundTicks)
	canvas := vgsvg.New(width, 230)
	p.Draw(draw.Crop(draw.New(canvas), 0, -legendGap-10, 3, -6))
	legend.Draw(draw.Crop(draw.New(canvas), width-legendGap, 0, 0, -6))
	return canvas, nil
}

// roundTicks marks an axis from zero in steps of 1, 2 or 5 times a power of ten.
func roundTicks(_, top float64) (ticks []plot.Tick) {
	step := math.Pow(10, math.Floor(math.Log10(top))-1)
	for _, factor := range []float64{2, 2.5, 2, 2} {
		if top/step > 6 {
			step *= factor
		}
	}
	for i := 0.0; step > 0 && i*step <= top; i++ {
		ticks = append(ticks, plot.Tick{Value: i * step, Label: strconv.FormatFloat(i*step, 'f', max(0, -int(math.Floor(math.Log10(step)+1e-9))), 64)})
	}
	return ticks
}
