"""Operations: a plain torch reference, and faster variants that tests hold to it."""
