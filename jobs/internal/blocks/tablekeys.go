package blocks

// A TableKeyHolder is the settings of an output that embed [Tables].
type TableKeyHolder interface{ TableKeys() *Tables }

// TableKeys implements [TableKeyHolder].
func (t *Tables) TableKeys() *Tables { return t }
